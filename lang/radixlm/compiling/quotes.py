"""In a trace, stands for a typed variable where the body put it into a later text."""

from ..dtypes import may_lead_with_space
from ..history import EMPTY
from ..ir import Call


class Quote(Call):
    """A call's text, less the space before the value. It has that call's place."""

    def __init__(self, source: Call) -> None:
        super().__init__(source.op, EMPTY, source.path, source.number, source.choice)
        self.source = source


def quote(call: Call) -> Call:
    """The item whose text is a call's variable."""
    return Quote(call) if may_lead_with_space(call.op) else call


def source_of(call: Call) -> Call:
    return call.source if isinstance(call, Quote) else call
