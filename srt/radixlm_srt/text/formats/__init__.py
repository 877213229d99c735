"""Reply formats: how each family of models writes its thoughts and its tool calls.

Start at base.py. A `ChatTemplate` has its model's `format`, and makes a `ReplyParser` for each
reply. A new format is a file here and an entry in FORMATS.
"""

from ...common.errors import StartupError
from .base import Expected, ReplyFormat, ThoughtState, Tools
from .deepseek import DEEPSEEK_V3, DEEPSEEK_V3_1, DEEPSEEK_V3_2, DEEPSEEK_V4, DEEPSEEK_V4_1
from .events import CallArguments, CallStart, Event, Text, Thought
from .gemma import GEMMA_4
from .glm import GLM, GLM_4_5
from .harmony import HARMONY
from .hermes import HERMES
from .llama import LLAMA_3
from .mistral import MISTRAL, MISTRAL_LIST, MISTRAL_SPACED_LIST
from .parser import ReplyParser
from .phi import PHI_4_MINI
from .qwen_xml import QWEN_XML

__all__ = [
    "FORMATS",
    "CallArguments",
    "CallStart",
    "Event",
    "Expected",
    "ReplyFormat",
    "ReplyParser",
    "Text",
    "Thought",
    "ThoughtState",
    "Tools",
    "find_format",
]

# The first whose marks are all in a template is that template's.
IN_ORDER = (
    HARMONY,
    GEMMA_4,
    QWEN_XML,
    GLM,
    GLM_4_5,
    DEEPSEEK_V3_2,
    DEEPSEEK_V4_1,
    DEEPSEEK_V4,
    DEEPSEEK_V3,
    DEEPSEEK_V3_1,
    MISTRAL,
    MISTRAL_SPACED_LIST,
    MISTRAL_LIST,
    PHI_4_MINI,
    HERMES,
    LLAMA_3,
)
FORMATS = {form.name: form for form in IN_ORDER}


def find_format(template: str, name: str | None = None) -> ReplyFormat:
    """The format of that name, or else the one that a chat template's source shows."""
    if name is None:
        found = (form for form in IN_ORDER if all(mark in template for mark in form.marks))
        return next(found, HERMES)
    if name not in FORMATS:
        names = ", ".join(sorted(FORMATS))
        raise StartupError(f"reply_format must be one of {names}, not {name!r}")
    return FORMATS[name]
