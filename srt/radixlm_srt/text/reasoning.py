"""Separates a thinking model's reply into reasoning and content as its text arrives."""

from typing import Literal, NamedTuple

from .scanners import TagScanner


class ThoughtTags(NamedTuple):
    open: str
    close: str
    blanks: str = "\n"  # the characters that are dropped next to either tag


THINK = ThoughtTags("<think>", "</think>")


def starts_thinking(prompt: str, begun_reply: str, tags: ThoughtTags = THINK) -> bool:
    """Whether the model's next token is inside a thought that is open already.

    ``begun_reply`` is the reply so far, with which ``prompt`` ends. Either it or the template may
    have opened the thought. A tag that neither begins a line nor ends the prompt is only a mention.
    """
    if prompt.rstrip().endswith(tags.open):
        return True
    _, closed, since_closed = begun_reply.rpartition(tags.close)
    if any(line.lstrip().startswith(tags.open) for line in since_closed.split("\n")):
        return True
    if closed:
        return False
    before_reply = prompt.removesuffix(begun_reply)
    return before_reply.rstrip().endswith(tags.open)


class ReasoningSplitter:
    """Splits one reply, with the same result however its text is divided.

    Only a thought at the very start counts. Blanks next to its tags are dropped.
    """

    def __init__(
        self,
        thinking: bool,
        continued: bool = False,
        tags: ThoughtTags = THINK,
        closed: bool = False,
    ) -> None:
        """``thinking``: the prompt has opened a thought. ``continued``: and written some of it.

        ``closed``: the prompt ends with the closing tag.
        """
        self._tags = tags
        self._state: Literal["undecided", "thinking", "answering"]
        self._state = "thinking" if thinking else "undecided"
        self._after_tag = closed or (thinking and not continued)  # only blanks have followed it
        self._close_scanner = TagScanner(tags.close, tags.blanks)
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
        if unindented.startswith(self._tags.open):
            self._state = "thinking"
            self._after_tag = True
            return unindented.removeprefix(self._tags.open)
        if self._tags.open.startswith(unindented) and not final:  # Too early to tell.
            self._indent.append(text.removesuffix(unindented))
            self._held = unindented
            return ""
        self._state = "answering"
        return "".join(self._indent) + text

    def _trim(self, text: str) -> str:
        """Drop the blanks that follow a tag."""
        if self._after_tag:
            text = text.lstrip(self._tags.blanks)
            self._after_tag = not text
        return text
