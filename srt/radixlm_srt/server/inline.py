"""Says which requests are handled on the event loop.

The rest go to a thread, to keep other streams moving. Their fields have not been checked yet.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..api import program
from ..api.body import MAX_BODY_BYTES
from ..api.openai.constraint_fields import FLAT_FIELDS
from ..api.service import INLINE_CHOICES, Json
from ..frontend.images import count_image_parts

PARSED_BYTES = 2**17  # The largest body that is parsed on the loop, where little else is done.

# A request with one of these may have to wait for a compiler.
COMPILED_FIELDS = frozenset(
    {
        *FLAT_FIELDS,
        "response_format",
        "structured_outputs",
        "stop_regex",
        "tools",
        "sampling_params",
        # A thought's budget is a grammar too.
        "thinking_budget",
        "thinking_token_budget",
        "reasoning",
        "thinking",
    }
)


class Inline(NamedTuple):
    """A route's rule. A request stays on the loop if it is both small and quick."""

    most_bytes: int
    is_quick: Callable[[Json], bool]


def _is_quick(fields: Json) -> bool:
    """Whether a request has no images, compiles nothing and has few choices."""
    if fields.get("image_data") or count_image_parts(fields.get("messages")):
        return False
    n = fields.get("n")
    choices = n if isinstance(n, int | float) else 1
    for name in ("prompt", "text", "input_ids"):
        prompts = fields.get(name)
        if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int):
            choices *= len(prompts)
    return choices <= INLINE_CHOICES and COMPILED_FIELDS.isdisjoint(fields)


API_INLINE = Inline(most_bytes=4096, is_quick=_is_quick)
PROGRAM_INLINE = Inline(most_bytes=PARSED_BYTES, is_quick=program.is_quick)
# Only a chain's shape is read at first.
CHAIN_INLINE = Inline(most_bytes=PARSED_BYTES, is_quick=lambda fields: True)
# A few bytes may name a long stored conversation, or hold a schema deep inside.
NEVER_INLINE = Inline(most_bytes=0, is_quick=lambda fields: False)
ALWAYS_INLINE = Inline(most_bytes=MAX_BODY_BYTES, is_quick=lambda fields: True)
