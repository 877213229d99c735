"""The calls of the language, over HTTP and in process alike. They are private to it.

A program's text is settled ids, which its earlier replies held, and then text that has yet to be
tokenised. Each reply adds to the ids, and says how many characters at the end of the text they
leave out: those are "unsettled". A call's text and choices are marked text (text/marks.py), and no
count of characters includes the marks.
"""

import hashlib
import json

from ...common.params import CONSTRAINTS
from ..service import INLINE_CHOICES, Json, Service
from ..sglang.bodies import RENAMED
from .bodies import MAX_LEASE_LENGTH, ModelBody, ReleaseBody
from .chain import read_chain, run_chain
from .gen import gen_call
from .images import keep_image
from .select import select_call

__all__ = ["ANSWERS", "CALLS", "is_quick", "read_chain", "run_chain"]

QUICK_CHARACTERS = 2**16  # up to 30 ms of tokenising on two CPUs, if none of it has been seen
COMPILED_NAMES = [RENAMED.get(name, name) for name in (*CONSTRAINTS, "stop_regex")]


def is_quick(fields: Json) -> bool:
    """Whether a call can be prepared on the event loop. Its fields have not been checked yet.

    Settled ids cost little however many they are, so only new text can make a call worth a thread.
    A thread would hardly get the GIL while a program's other forks arrive, and they all wait for
    its text.
    """
    sampling = fields.get("sampling_params")
    if isinstance(sampling, dict) and not sampling.keys().isdisjoint(COMPILED_NAMES):
        return False  # It may have to wait for a compiler.

    if fields.get("tools") or fields.get("images"):
        return False

    choices = fields.get("choices")
    if not isinstance(choices, list | tuple):
        choices = ()
    if len(choices) > INLINE_CHOICES:
        return False

    # The text is tokenised alone, and again before each choice.
    text_characters = len(str(fields.get("text", ""))) * (1 + len(choices))
    choice_characters = sum(len(str(choice)) for choice in choices)
    return text_characters + choice_characters <= QUICK_CHARACTERS


def template(service: Service, fields: Json) -> Json:
    """Give the chat template and its special tokens, with which a program renders its own text."""
    frontend = service.frontend
    return {
        "source": frontend.template.source,
        "tool_source": frontend.template.tool_source,
        "tokens": frontend.tokenizer.named,
        "controls": frontend.template.controls,
        "reply_format": frontend.template.format.name,
        "thinks": frontend.template.format.thinks,
        "placeholder": frontend.images.placeholder,
    }


def model(service: Service, fields: Json) -> Json:
    """Give a digest of the settings that say which model this is. Checkpoint files depend on it."""
    config = service.frontend.config
    settings = [config.model, config.tokenizer, config.chat_template, config.quantize]
    if config.revision:
        settings.append(f"revision {config.revision}")
    weights = service.frontend.core.weights
    if weights.updates:
        settings.append(weights.version)
    if adapter := service.frontend.adapters.digest(service.read(fields, ModelBody).lora):
        settings.append(adapter)
    return {"digest": hashlib.sha256(json.dumps(settings).encode()).hexdigest()}


def release(service: Service, fields: Json) -> Json:
    """End the leases of programs that have finished."""
    body = service.read(fields, ReleaseBody)
    leases = [lease for lease in body.leases if len(lease) <= MAX_LEASE_LENGTH]
    service.frontend.core.release(leases)
    return {}


# By name: the calls that run the model, and those that are answered at once.
CALLS = {"gen": gen_call, "select": select_call}
ANSWERS = {"template": template, "model": model, "release": release, "image": keep_image}
