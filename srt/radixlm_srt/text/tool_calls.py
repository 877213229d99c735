"""How models write tool calls, and a streaming parser for them.

The grammar dictates every character around a call's name and arguments, so the parser need not
guess. Its result does not depend on how the text is divided on arrival.
"""

from typing import Literal, NamedTuple

from .scanners import TagScanner

LLAMA_TAG = "<|python_tag|>"  # Llama 3 may put it before a call.


class ToolFormat(NamedTuple):
    """The fixed text that a family of models writes around its calls. Two calls read:

    start before_name NAME after_name ARGUMENTS between NAME after_name ARGUMENTS end
    """

    start: str
    before_name: str
    after_name: str
    between: str
    end: str
    only_at_start: bool = False  # True if calls must begin the reply, and cannot follow text


HERMES = ToolFormat(
    start="<tool_call>",
    before_name='\n{"name": "',
    after_name='", "arguments": ',
    between='}\n</tool_call>\n<tool_call>\n{"name": "',
    end="}\n</tool_call>",
)
LLAMA = ToolFormat(
    start='{"name": "',
    before_name="",
    after_name='", "parameters": ',
    between='}; {"name": "',
    end="}",
    only_at_start=True,
)
MISTRAL = ToolFormat(
    start="[TOOL_CALLS]",
    before_name='[{"name": "',
    after_name='", "arguments": ',
    between='}, {"name": "',
    end="}]",
)
MISTRAL_SPACED = MISTRAL._replace(before_name=' [{"name": "')
MISTRAL_TAGGED = ToolFormat(
    start="[TOOL_CALLS]",
    before_name="",
    after_name="[ARGS]",
    between="[TOOL_CALLS]",
    end="",
)


def tool_format(template: str) -> ToolFormat:
    """Recognise a model's format from the source of its chat template. Hermes is the default."""
    if "[TOOL_CALLS]" in template:
        if "[ARGS]" in template:
            return MISTRAL_TAGGED
        if "[TOOL_CALLS] [" in template:
            return MISTRAL_SPACED
        return MISTRAL
    if "ipython" in template and "<tool_call>" not in template:
        return LLAMA
    return HERMES


class CallPart(NamedTuple):
    """A streamed piece of one call: first its name, then its arguments bit by bit."""

    call: int  # which of the reply's calls, from 0
    name: str | None  # only on a call's first part
    arguments: str


ParserState = Literal[
    "searching",  # in content, where a call may begin anywhere
    "undecided",  # at the start of the reply, which is the only place where a call may begin
    "prose",  # in content, where no call can begin any more
    "before_name",  # in the fixed text that leads to a call's name, or follows the last call
    "name",
    "arguments",
]


class ToolCallParser:
    """Separates a reply into content and tool calls as its text arrives.

    A model may write without end in any state, so no push copies or searches the earlier text.
    """

    def __init__(self, form: ToolFormat, after_text: bool) -> None:
        """With ``after_text``, a call may follow other text, if the format allows that."""
        self.form = form
        self.calls = 0  # how many have been named
        anywhere = after_text and not form.only_at_start
        self._state: ParserState = "searching" if anywhere else "undecided"
        self._held = ""  # text that has arrived and is still to be read
        self._searched: list[str] = []  # text before that, in which the next marker does not begin
        self._unnamed_call: list[str] = []  # the first call's text, until it has a name
        self._start_scanner = TagScanner(form.start, blanks=None)
        self._object_scanner = JsonObjectScanner()

    @property
    def has_whole_calls(self) -> bool:
        """Whether there is a call, and the last one's arguments are complete."""
        return self.calls > 0 and self._state == "before_name"

    def push(self, text: str, final: bool) -> tuple[str, list[CallPart]]:
        """Read more text. Returns the content, and the parts of calls, that became certain."""
        self._held += text
        content = ""
        if self._state == "searching":
            content = self._search_for_start(final)
        elif self._state == "undecided":
            content = self._decide_at_start(final)
        elif self._state == "prose":
            content = self._take_held()
        elif not self.calls:
            self._unnamed_call.append(text)

        parts = self._read_calls()
        if final and not self.calls:  # What never came to name a tool is content after all.
            content += "".join(self._unnamed_call)
        return content, parts

    def _search_for_start(self, final: bool) -> str:
        """Take the content before the first call, less the whitespace next to that call."""
        content, after_start = self._start_scanner.push(self._take_held(), final)
        if after_start is not None:
            self._state = "before_name"
            self._held = after_start
            self._unnamed_call = [*self._start_scanner.padding, self.form.start, after_start]
        return content

    def _decide_at_start(self, final: bool) -> str:
        """Find out whether the reply begins with a call. If it does not, take it as content."""
        openings = (self.form.start, LLAMA_TAG + self.form.start)
        if self._held.startswith(openings):
            self._state = "before_name"
            self._unnamed_call = [self._held]
            self._read_until(self.form.start)
            return ""
        if any(opening.startswith(self._held) for opening in openings):  # Too early to tell.
            return self._take_held() if final else ""
        self._state = "prose"
        return self._take_held()

    def _read_calls(self) -> list[CallPart]:
        """Go through names and arguments for as long as the held text lasts."""
        parts: list[CallPart] = []
        while True:
            if self._state == "before_name":
                marker = self.form.between if self.calls else self.form.before_name
                if self._read_until(marker) is None:
                    return parts
                self._state = "name"
            elif self._state == "name":
                name = self._read_until(self.form.after_name)
                if name is None:
                    return parts
                parts.append(CallPart(self.calls, name=name, arguments=""))
                self.calls += 1
                self._state = "arguments"
            elif self._state == "arguments" and self._held:
                parts.append(CallPart(self.calls - 1, name=None, arguments=self._read_arguments()))
            else:
                return parts

    def _read_until(self, marker: str) -> str | None:
        """Read past ``marker`` and return the text before it, or None if it has not arrived."""
        at = self._held.find(marker)
        if at < 0:
            # Only the end stays held, since the marker may have begun there.
            self._searched.append(self._held[: -len(marker)])
            self._held = self._held[-len(marker) :]
            return None
        before = "".join(self._searched) + self._held[:at]
        self._searched = []
        self._held = self._held[at + len(marker) :]
        return before

    def _read_arguments(self) -> str:
        """Take the held text as far as the end of the arguments' JSON object."""
        text = self._take_held()
        end = self._object_scanner.find_end(text)
        if end is None:
            return text
        self._state = "before_name"
        self._held = text[end:]
        return text[:end]

    def _take_held(self) -> str:
        text = self._held
        self._held = ""
        return text


class JsonObjectScanner:
    """Finds where a JSON object ends, by counting the braces outside its strings."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped = False  # the character before was a backslash that escapes this one

    def find_end(self, text: str) -> int | None:
        """Read more of the object. Returns the index after its last brace, if that is in here."""
        for at, char in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif char == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = char == "\\"
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if self._depth == 0:
                    return at + 1
        return None
