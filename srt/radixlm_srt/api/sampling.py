"""The sampling fields that every API spells as `SamplingParams` does, as a base for bodies.

A field that is added to `SamplingParams` appears in every such body, unless it is listed here.
"""

from typing import TYPE_CHECKING, Any

import msgspec

from ..common.fields import declarations
from ..common.params import SamplingParams
from .body import Body

# Each API declares these itself, under its own name or with its own default, or does not take them.
NOT_SHARED = (
    "max_tokens",
    "min_tokens",
    "n",
    "seed",
    "include_stop",
    "logprobs",
    "prompt_logprobs",
    "prompt_logprobs_start",
    "lora",
    "cache_salt",
    "priority",
    "grammar",
    "output_type",
)
SHARED = [field for field in declarations(SamplingParams) if field.name not in NOT_SHARED]

if TYPE_CHECKING:  # A type checker cannot follow a class that is built at run time.
    SharedSampling = Body
else:
    # Each is optional. msgspec checks its type, and SamplingParams its range.
    SharedSampling = msgspec.defstruct(
        "SharedSampling",
        [(field.name, field.type | None, None) for field in SHARED],
        bases=(Body,),
        module=__name__,
        kw_only=True,
    )


def shared_values(body: SharedSampling) -> dict[str, Any]:
    """A body's shared fields, as arguments of `SamplingParams`."""
    values = {field.name: getattr(body, field.name) for field in SHARED}
    for name in ("stop", "stop_regex"):
        if not values[name]:  # Over HTTP, an empty string means no stop.
            values[name] = None
    return values
