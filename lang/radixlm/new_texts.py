"""For view.py: the text that a state gained between one call and the next."""

from collections import Counter
from collections.abc import Sequence

from .contents import Contents
from .errors import BackendError
from .executor import Run
from .history import History
from .ir import Call
from .text.cursor import Cursor


class NewTexts:
    """Goes through a finished run's calls in order, and reads each item once."""

    def __init__(self, run: Run, previous_calls: Sequence[Call | None]) -> None:
        """``previous_calls`` has an entry for each read that is to come."""
        self._template = None
        if run.template and not run.template.error:
            self._template = run.template.result
        # A cursor is as long as a prompt, so each is dropped after its last use.
        self._cursors: dict[Call | None, Cursor] = {}  # after a call
        self._uses = Counter(map(_last_reply, previous_calls))

    def before(self, call: Call) -> str:
        text, cursor = self._read(call.before, call.previous)
        if self._uses[call]:
            self._cursors[call] = cursor.skip([call])
        return text

    def at_end(self, contents: Contents) -> str:
        text, _ = self._read(contents.history, contents.last_call)
        return text

    def _read(self, history: History, previous: Call | None) -> tuple[str, Cursor]:
        reply = _last_reply(previous)
        if previous and reply in self._cursors:
            cursor = self._cursors[reply]
            items = history.since(len(previous.before) + 1)
        else:  # It is the first, or follows a call of an earlier run.
            cursor = Cursor()
            items = history.since(0)
        self._uses[reply] -= 1
        if not self._uses[reply]:
            self._cursors.pop(reply, None)
        try:
            return cursor.read(items, self._template)
        except BackendError as error:
            return f"({error})", cursor.skip(items)


def _last_reply(call: Call | None) -> Call | None:
    """The call itself, or the one that a tool loop ended with."""
    if call and call.steps and isinstance(last := call.steps[-1], Call):
        return last
    return call
