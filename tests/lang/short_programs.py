"""What the language's tests share to write a program in a line."""

import dataclasses
import json
from typing import Literal

import radixlm as rl
from radixlm.ir import Result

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


def calling(*calls):
    """For `Scripted`: a reply that calls tools. Each call is a name and its arguments."""
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    return [
        {"id": f"call{index}", "type": "function", "function": function}
        for index, function in enumerate(functions)
    ]


class Scripted(rl.OpenAI):
    """Gives these replies in turn, a character at a time, and keeps the requests."""

    def __init__(self, replies):
        super().__init__("none", base_url="http://127.0.0.1")
        self._replies = iter(replies)
        self.requests = []

    async def _generate(self, source, options, on_text):
        self.requests.append((source, options))
        reply = next(self._replies)
        text = reply if isinstance(reply, str) else ""
        for character in text if on_text else "":
            on_text(character, {})
        result = Result(text, {"finish_reason": {"type": "stop"}})
        if source.reply:
            result.set_reply(text, "", [] if isinstance(reply, str) else reply)
        return result

    async def _score(self, source, choices, unconditional, options):
        raise NotImplementedError("A script has no scores")  # The base class would send a request.
