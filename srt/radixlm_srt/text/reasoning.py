"""Parts a thinking model's reply into reasoning and content, however the text is divided on arrival."""

from .pipeline import TagScanner
from .tokenizer import THINKING_TAGS

OPEN, CLOSE = THINKING_TAGS


def starts_thinking(prompt: str, begun_reply: str) -> bool:
    """Whether the template, or the reply so far, has opened a thought already. The prompt ends with that reply.

    A tag that neither begins a line nor ends the prompt is only a mention of it.
    """
    _, closed, rest = begun_reply.rpartition(CLOSE)
    if prompt.rstrip().endswith(OPEN) or any(line.lstrip().startswith(OPEN) for line in rest.split("\n")):
        return True
    return not closed and prompt.removesuffix(begun_reply).rstrip().endswith(OPEN)


class ReasoningSplitter:
    """Only a thought at the very start counts. Newlines next to the tags belong to neither part."""

    def __init__(self, thinking: bool, continued: bool = False) -> None:
        self._state = "thinking" if thinking else "undecided"
        self._after_tag = thinking and not continued
        self._thought = TagScanner(CLOSE, "\n")
        self._indent: list[str] = []  # whitespace that is content unless a thought follows it
        self._held = ""

    def push(self, text: str, final: bool) -> tuple[str, str]:
        """The reasoning and the content that are now certain."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._state == "undecided":
            start = text.lstrip()
            if start.startswith(OPEN):
                self._state, self._after_tag, text = "thinking", True, start.removeprefix(OPEN)
            elif OPEN.startswith(start) and not final:
                self._indent.append(text.removesuffix(start))
                self._held = start
                return "", ""
            else:
                self._state, text = "answering", "".join(self._indent) + text
        if self._state == "thinking":
            reasoning, rest = self._thought.push(self._trim(text), final)
            if rest is None:
                return reasoning, ""
            self._state, self._after_tag, text = "answering", True, rest
        return reasoning, self._trim(text)

    def _trim(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text
