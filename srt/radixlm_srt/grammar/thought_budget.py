"""Closes a thought that has used up its tokens.

The budget travels as a note in the grammar's JSON, so it reaches the core and the sandboxes alike.
"""

import json
from typing import Any, NamedTuple

from llguidance import LLMatcher

from ..text.formats import ReplyFormat
from ..text.tokenizer import Tokenizer
from .vocabulary import Vocabulary

NOTE = "thought_budget"


class Budget(NamedTuple):
    tokens: int
    opening: str  # what a reply with a thought begins with; empty if the prompt has opened one
    gap: str  # what the template writes before the closing tag
    closing: str
    closing_id: int | None  # the control token for that tag
    spellings: dict[str, str]  # of the control tokens among the format's tags, by id


def budget_note(
    tokens: int, opening: str, form: ReplyFormat, tokenizer: Tokenizer
) -> dict[str, Any]:
    ids = {tag: tokenizer.backend.token_to_id(tag) for tag in form.parsed_tags}
    controls = {tag: token for tag, token in ids.items() if token in tokenizer.control_ids}
    closing = form.thought.close
    spellings = {str(token): tag for tag, token in controls.items()}
    gap = form.style.thought_end
    return {NOTE: Budget(tokens, opening, gap, closing, controls.get(closing), spellings)}


def read_budget(grammar: str) -> Budget | None:
    note = json.loads(grammar).get(NOTE) if NOTE in grammar else None
    return Budget(*note) if note else None


class ThoughtCounter:
    """Follows one reply until its thought has ended, or it has proved to have none."""

    def __init__(self, budget: Budget, vocabulary: Vocabulary) -> None:
        self._budget = budget
        self._vocabulary = vocabulary
        self._unopened = budget.opening.encode()  # what is still to come of the opening
        self._tail = b""  # the thought's last bytes
        self._left = budget.tokens
        self.done = False

    def read(self, token: int) -> None:
        if self.done:
            return
        spelling = self._budget.spellings.get(str(token))
        text = spelling.encode() if spelling else self._vocabulary.tokens.decode_bytes([token])
        opening = self._unopened
        if opening:
            self.done = not (opening.startswith(text) or text.startswith(opening))
            self._unopened = opening[len(text) :]
            self._tail = text[len(opening) :]
            return
        closing = self._budget.closing.encode()
        self._tail = self._tail[-len(closing) :] + text
        self._left -= 1
        self.done = closing in self._tail

    def ending(self, matcher: LLMatcher) -> list[int]:
        """The tokens that close the thought, if it is time. They wait for a character to end."""
        if self.done or self._unopened or self._left > 0:
            return []
        budget = self._budget
        text = "" if self._tail.endswith(budget.gap.encode()) else budget.gap
        tokenize = self._vocabulary.tokens.tokenize_bytes
        if budget.closing_id is None:
            tokens = tokenize((text + budget.closing).encode())
        else:
            tokens = [*tokenize(text.encode()), budget.closing_id]
        return tokens if matcher.validate_tokens(tokens) == len(tokens) else []
