"""The start-up block: the lines in which an engine that is ready says what it chose."""

from ..common.config import EngineConfig
from ..common.images import SEEING_TYPES
from ..common.messages import Ready
from ..models.specs.model import ModelSpec
from ..text.chat_template import ChatTemplate

GIB = 2**30


def startup_block(
    config: EngineConfig, model: ModelSpec, template: ChatTemplate, ready: Ready, seconds: float
) -> str:
    wanted_context = model.context_length(config.context_length)
    topics = {
        "model": _model(config, model.family),
        "device": f"{ready.device} ({ready.device_name}), {ready.dtype}",
        "KV pool": _pool(config, ready, model.shard(config.tp)),
        "context": _context(ready.limits.context_length, wanted_context),
        "replies": _replies(template),
        "kernels": "; ".join(f"{purpose}: {kernel}" for purpose, kernel in ready.kernels.items()),
    }
    if model.family in SEEING_TYPES:
        topics["images"] = _images(ready)
    lines = [f"radixlm is ready in {seconds:.1f} s"]
    lines += [f"  {topic:8} {text}" for topic, text in topics.items()]
    return "\n".join(lines)


def _model(config: EngineConfig, family: str) -> str:
    if config.random_weights:
        return f"{config.model} ({family}, random weights)"
    return f"{config.model} ({family})"


def _images(ready: Ready) -> str:
    if isinstance(ready.sight, str):
        return f"none: {ready.sight}"
    return f"up to {ready.limits.image_tokens:,} tokens of them in a request"


def _replies(template: ChatTemplate) -> str:
    if not template.source:
        return "no chat template"
    form = template.format
    return f"{form.name} format, with thoughts" if form.thinks else f"{form.name} format"


def _pool(config: EngineConfig, ready: Ready, share: ModelSpec) -> str:
    """The pools' sizes, for one rank's ``share`` of the model."""
    limits = ready.limits
    in_windows = share.window_values(limits.context_length)
    values = limits.kv_tokens * (share.kv_values - in_windows) + limits.window_tokens * in_windows
    text = f"{limits.kv_tokens:,} tokens"
    if limits.window:
        text += f" and {limits.window_tokens:,} in windows of {limits.window:,}"
    if limits.state_slots:
        text += f" and {limits.state_slots:,} states"
    size = values * ready.kv_itemsize + limits.state_slots * share.state_bytes(ready.itemsize)
    text += f", {size / GIB:.3g} GiB"
    if config.tp > 1:
        text += " on each rank"
    if ready.kv_itemsize == 1:
        text += ", fp8"
    if limits.host_tokens:
        text += f"; {limits.host_tokens:,} tokens on the host"
    return text


def _context(length: int, wanted: int) -> str:
    if length < wanted:
        return f"{length:,} tokens (cut from {wanted:,} to fit the pool)"
    return f"{length:,} tokens"
