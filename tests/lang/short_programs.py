"""What the language's tests share to write a program in a line."""

import dataclasses
from typing import Literal

import radixlm as rl

GREEDY = {"temperature": 0, "ignore_eos": True}
WORDS = "[a-z ]{12}"  # The tiny model would otherwise write bytes that are not text.

# Writes nothing, and reports the prompt's tokens for `echoed_ids`.
ECHO = rl.gen("echo", max_tokens=0, return_logprob=True, logprob_start_len=0)


@dataclasses.dataclass
class Pet:
    kind: Literal["fox", "dog"]
    legs: bool


def run(backend, *expressions, **options):
    """Run a program that only appends the expressions."""

    @rl.function
    def program(s):
        for expression in expressions:
            s += expression

    return program.run(backend=backend, **options)


def echoed_ids(state):
    """The token ids that the model was given before `ECHO`."""
    entries = state.get_meta_info("echo")["input_token_logprobs"]
    return [token_id for _logprob, token_id, _text in entries]
