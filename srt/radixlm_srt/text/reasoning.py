"""Separates a thinking model's reply into reasoning and content as its text arrives."""

from typing import Literal

from .scanners import TagScanner
from .tokenizer import THINKING_TAGS

OPEN, CLOSE = THINKING_TAGS


def starts_thinking(prompt: str, begun_reply: str) -> bool:
    """Whether the model's next token is inside a thought that is open already.

    ``begun_reply`` is the reply so far, with which ``prompt`` ends. Either it or the template may
    have opened the thought. A tag that neither begins a line nor ends the prompt is only a mention.
    """
    if prompt.rstrip().endswith(OPEN):
        return True
    _, closed, since_closed = begun_reply.rpartition(CLOSE)
    if any(line.lstrip().startswith(OPEN) for line in since_closed.split("\n")):
        return True
    if closed:
        return False
    before_reply = prompt.removesuffix(begun_reply)
    return before_reply.rstrip().endswith(OPEN)


class ReasoningSplitter:
    """Splits one reply, with the same result however its text is divided.

    Only a thought at the very start counts. Newlines next to its tags are dropped.
    """

    def __init__(self, thinking: bool, continued: bool = False) -> None:
        """``thinking``: the prompt has opened a thought. ``continued``: and written some of it."""
        self._state: Literal["undecided", "thinking", "answering"]
        self._state = "thinking" if thinking else "undecided"
        self._after_tag = thinking and not continued  # nothing but newlines has followed a tag
        self._close_scanner = TagScanner(CLOSE, blanks="\n")
        self._indent: list[str] = []  # whitespace that is content unless a thought follows it
        self._held = ""  # what may be the start of the opening tag

    def push(self, text: str, final: bool) -> tuple[str, str]:
        """Read more text. Returns the reasoning and the content that became certain."""
        if self._state == "undecided":
            text = self._decide(text, final)

        reasoning = ""
        if self._state == "thinking":
            reasoning, after_close = self._close_scanner.push(self._trim(text), final)
            if after_close is None:
                return reasoning, ""
            self._state = "answering"
            self._after_tag = True
            text = after_close
        return reasoning, self._trim(text)

    def _decide(self, text: str, final: bool) -> str:
        """Find out whether the reply begins with a thought. Returns the text to go on with."""
        text = self._held + text
        unindented = text.lstrip()
        if unindented.startswith(OPEN):
            self._state = "thinking"
            self._after_tag = True
            return unindented.removeprefix(OPEN)
        if OPEN.startswith(unindented) and not final:  # Too early to tell.
            self._indent.append(text.removesuffix(unindented))
            self._held = unindented
            return ""
        self._state = "answering"
        return "".join(self._indent) + text

    def _trim(self, text: str) -> str:
        """Drop the newlines that follow a tag."""
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text
