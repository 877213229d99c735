"""Finds the tensors in loaded objects, so that they can be written or moved where they lie.

New weights are loaded as the first were, one part of the model at a time, and each tensor is then
copied onto its twin. So nothing here knows how a block fuses, packs, rounds or cuts its weights.
No object may make tensors from weights after it is built, since those would go stale.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from radixlm_kernels.adapters.interface import AdaptedLinear

from ...common.errors import StartupError

OUR_PACKAGES = ("radixlm_srt.", "radixlm_kernels.")
SETTINGS = (bool, int, float, str, slice)

# Takes a name for a part of the model, the part that serves, and the same part newly loaded.
Visit = Callable[[str, Any, Any], None]


def tensors_in(roots: Iterable[object]) -> Iterator[Tensor]:
    """Every tensor that can be reached through containers, our own objects and torch's modules."""
    pending = list(roots)
    seen: dict[int, object] = {}  # It holds them, so that no id is used again.
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Tensor):
            yield value
        else:
            pending.extend(_members(value).values())


def check_fits(name: str, old: object, new: object) -> None:
    """Refuse a part that differs in more than its tensors' values. A graph holds all the rest."""
    for place, own, twin in _twins(name, old, new):
        if _describe(own) != _describe(twin):
            raise StartupError(
                f"{place} would change from {_describe(own)} to {_describe(twin)}, "
                "which takes a new engine."
            )


def copy_part(old: object, new: object, memory_of: Callable[[Tensor], Tensor]) -> None:
    """Copy a part that fits. ``memory_of`` says where an old tensor's values are kept."""
    for _, own, twin in _twins("", old, new):
        if isinstance(own, Tensor):
            _stored(memory_of(own)).copy_(_stored(twin))


def _twins(name: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    """Both objects' members side by side, each pair once, and before what it holds."""
    pending = deque([(name, old, new)])
    seen = set()
    while pending:
        place, own, twin = pending.popleft()
        own = _without_adapters(own)
        twin = _without_adapters(twin)
        if (id(own), id(twin)) in seen:
            continue
        seen.add((id(own), id(twin)))
        yield place, own, twin
        own_members = _members(own)
        for key, member in _members(twin).items():
            pending.append((f"{place}.{key}", own_members.get(key), member))


def _without_adapters(value: object) -> object:
    """Adapters are no part of the model's weights, and outlast an update."""
    return value.base if isinstance(value, AdaptedLinear) else value


def _members(value: object) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        names = getattr(value, "_fields", range(len(value)))
        return dict(zip(names, value, strict=True))
    is_ours = type(value).__module__.startswith(OUR_PACKAGES)
    if is_ours or isinstance(value, torch.nn.Module):
        return getattr(value, "__dict__", {})
    return {}


def _describe(value: object) -> str:
    """All that must stay the same of a value, apart from its members."""
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(_stored(value).shape)}"
    if value is None or isinstance(value, SETTINGS):
        return repr(value)
    if isinstance(value, list | tuple | dict):
        return f"a {type(value).__name__} of {len(value)}"
    return f"a {type(value).__name__}"


def _stored(tensor: Tensor) -> Tensor:
    """A tensor without the repeats that `expand` gave it, which cannot be written."""
    if tensor.is_mkldnn:
        return tensor
    for side, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[side] > 1:
            tensor = tensor.narrow(side, 0, 1)
    return tensor
