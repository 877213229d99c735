"""In a compiled program, stands for a typed variable where the body put it into a later text."""

from .dtypes import may_lead_with_space, without_leading_space
from .history import EMPTY
from .ir import Call, Result


class Quote(Call):
    """Ends when a call does, with its text less the space before the value. It sends nothing."""

    def __init__(self, source: Call) -> None:
        super().__init__(source.op, EMPTY, source.path, source.number)
        self.source = source
        source.done.then(self._end)

    def _end(self) -> None:
        self.error = self.source.error
        if self.error is None:
            result = self.source.result
            self.result = Result(without_leading_space(self.op, result.text), result.meta)
        self.done.set()


def quote(call: Call) -> Call:
    """The item whose text is a call's variable."""
    return Quote(call) if may_lead_with_space(call.op) else call


def source_of(call: Call) -> Call:
    return call.source if isinstance(call, Quote) else call
