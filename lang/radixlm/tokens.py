"""The token ids that the model read and wrote in a state, for a trainer."""

from array import array
from typing import Any, NamedTuple

from .executor import Run
from .history import History
from .ir import Call, Result, Variable, calls_in
from .text.transcript import with_steps
from .waiting import Waits

HOW_TO_ASK = "Give return_token_ids=True to each gen whose tokens you want. A saved state has none."


class Tokens(NamedTuple):
    """Three lists of one length."""

    ids: list[int]
    sampled: list[bool]  # whether the model drew the token, after exactly the ids before it
    logprobs: list[float | None]  # of the sampled ones, where the gen had return_logprob


def tokens_of_history(history: History) -> Tokens:
    """Those of the last gen that kept its ids, with what each earlier one sampled among them."""
    results = [call.result for call in calls_in(with_steps(history)) if call.result.token_ids]
    if not results:
        raise ValueError(f"This state has kept no token ids. {HOW_TO_ASK}")
    return _merged(results)


def tokens_of_variable(run: Run, variable: Variable) -> Waits[Any]:
    """Those of one gen, in which all that came before it counts as given."""
    if isinstance(variable, list):
        each = []
        for item in variable:  # A comprehension cannot yield.
            each.append((yield from tokens_of_variable(run, item)))
        return each
    result = (yield from variable.outcome()) if isinstance(variable, Call) else None
    if result is None or result.token_ids is None:
        raise ValueError(f"This variable has kept no token ids. {HOW_TO_ASK}")
    return _merged([result])


def _merged(results: list[Result]) -> Tokens:
    ids = _unpacked(results[-1])
    tokens = Tokens(ids.tolist(), sampled=[False] * len(ids), logprobs=[None] * len(ids))
    for result in results:
        assert result.token_ids is not None
        own_ids = _unpacked(result)
        flags = result.token_ids.sampled
        start = len(own_ids) - len(flags)
        # A template may have rewritten this gen's prompt, and a stop string may have cut its end.
        if own_ids[:start] != ids[:start]:
            continue
        entries = result.meta.get("output_token_logprobs") or ()
        logprobs = [logprob for logprob, _id, _text in entries]
        for position in range(start, min(len(own_ids), len(ids))):
            if own_ids[position] != ids[position]:
                break
            if flags[position - start]:
                tokens.sampled[position] = True
                tokens.logprobs[position] = logprobs[position - start] if logprobs else None
    return tokens


def _unpacked(result: Result) -> "array[int]":
    assert result.token_ids is not None
    return array("i", result.token_ids.packed)
