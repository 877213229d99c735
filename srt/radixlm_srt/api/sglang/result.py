"""Gathers a choice's outputs into SGLang's result."""

import time
from collections.abc import Callable, Sequence

from ...common.outputs import Logprob, Output
from ...common.params import SamplingParams
from ...text.tokenizer import Tokenizer
from ..json_pieces import JsonList
from ..service import Json

# A token's logprob, id and text. It is a plain tuple because orjson cannot write a named one.
ScoreEntry = tuple[float | None, int, str | None]


class Result:
    """One choice so far. A streamed event repeats everything that came before it."""

    def __init__(
        self,
        request_id: str,
        prompt: Sequence[int],
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        new_list: Callable[[], list[object] | JsonList],
    ) -> None:
        """With a ``tokenizer``, each scored token is given with its text.

        ``new_list`` makes a list for logprobs. A `JsonList` is not encoded again for each event.
        """
        self._new_list = new_list
        self._prompt = prompt
        self._first_scored = params.prompt_logprobs_start
        self._has_alternatives = bool(params.logprobs)
        self._tokenizer = tokenizer
        self._began = time.perf_counter()
        self._text = ""
        self._ids: list[int] = []
        self.id = request_id
        self._meta: Json = {"id": request_id, "forced_tokens": 0}

    def add(self, output: Output) -> Json:
        """Take in a part of the output, and return the whole so far."""
        # Python appends to a string without a copy only while there is one reference to it.
        text = self._text
        self._text = ""
        text += output.text
        self._text = text

        self._ids += output.token_ids
        self._meta["forced_tokens"] += output.forced_tokens
        if output.logprobs is not None:
            prompt_scores = (output.prompt_logprobs or [])[self._first_scored :]
            prompt_ids = self._prompt[self._first_scored :] if prompt_scores else []
            self._add_scores("input", prompt_ids, prompt_scores)
            self._add_scores("output", output.token_ids, output.logprobs)

        meta = self._meta | {
            "finish_reason": None,
            "prompt_tokens": output.prompt_tokens,
            "completion_tokens": len(self._ids),
            "cached_tokens": output.cached_tokens,
            "weight_version": output.weight_version,
        }
        if output.finish_reason:
            meta["finish_reason"] = self._finish_reason(output)
            meta["e2e_latency"] = time.perf_counter() - self._began
        return {"text": self._text, "output_ids": self._ids, "meta_info": meta}

    def _finish_reason(self, output: Output) -> Json:
        if output.finish_reason == "stop":
            return {"type": "stop", "matched": output.matched_stop}
        return {"type": output.finish_reason, "length": len(self._ids)}

    def _add_scores(self, side: str, ids: Sequence[int], scores: Sequence[Logprob | None]) -> None:
        """Extend the lists of logprobs of one side: "input" or "output"."""
        entries = self._meta.setdefault(f"{side}_token_logprobs", self._new_list())
        logprobs = [score.logprob if score else None for score in scores]
        entries.extend(map(self._entry, ids, logprobs))

        if self._has_alternatives:
            alternatives = self._meta.setdefault(f"{side}_top_logprobs", self._new_list())
            alternatives.extend(map(self._alternatives, scores))

    def _alternatives(self, score: Logprob | None) -> list[ScoreEntry] | None:
        if score is None:
            return None
        return [self._entry(token, logprob) for token, logprob in score.top]

    def _entry(self, token: int, logprob: float | None) -> ScoreEntry:
        if self._tokenizer is None:
            return logprob, token, None
        return logprob, token, self._tokenizer.token_bytes(token).decode(errors="replace")
