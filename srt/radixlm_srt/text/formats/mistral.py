"""Mistral: a JSON list of calls up to Small 3.1, and each call between tags since."""

import hashlib
import re
import secrets
from collections.abc import Sequence
from dataclasses import replace

from ..reasoning import ThoughtTags
from .base import THOUGHT_KEYS, UNSPACED, ReplyFormat, Tool, Turn

CALL_ID = re.compile(r"[A-Za-z0-9]{9}")  # The templates refuse any other.


class Mistral(ReplyFormat):
    def new_call_id(self) -> str:
        return _short_id(secrets.token_hex())

    def adapt(
        self, turns: list[Turn], tools: Sequence[Tool] | None
    ) -> tuple[list[Turn], Sequence[Tool] | None]:
        """Shorten the ids that a client made, and put thoughts where every version takes them."""
        for turn in turns:
            for call in turn.get("tool_calls", ()):
                call["id"] = _short_id(call.get("id"))
            if turn["role"] == "tool":
                turn["tool_call_id"] = _short_id(turn.get("tool_call_id"))
            if "thinking" in turn and self.thinks:
                thought = self.thought.open + turn["thinking"] + self.thought.close
                turn["content"] = thought + turn["content"]
                for key in THOUGHT_KEYS:
                    del turn[key]
        return turns, tools


def _short_id(call_id: object) -> str:
    if isinstance(call_id, str) and CALL_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]


MISTRAL = Mistral(
    name="mistral",
    marks=("[TOOL_CALLS]", "[ARGS]"),
    tags=("[TOOL_CALLS]", "[ARGS]"),
    start="[TOOL_CALLS]",
    after_name="[ARGS]",
    between="[TOOL_CALLS]",
    thought=ThoughtTags("[THINK]", "[/THINK]", blanks=""),
    style=UNSPACED,
)
MISTRAL_LIST = replace(
    MISTRAL,
    name="mistral-list",
    marks=("[TOOL_CALLS]",),
    before_name='[{"name": "',
    after_name='", "arguments": ',
    between='}, {"name": "',
    end="}]",
)
# The models with a SentencePiece tokenizer.
MISTRAL_SPACED_LIST = replace(
    MISTRAL_LIST, name="mistral-spaced-list", marks=("[TOOL_CALLS] [",), before_name=' [{"name": "'
)
