"""Routes a transformers model's attention calls to a function of ours."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

# The names of two attention implementations. Under the first, transformers makes no mask.
# Under the second, a layer's mask is one number: the size of its window.
SERVING = "radixlm"
PROBING = "radixlm_probe"


class AttentionCall(NamedTuple):
    """One layer's call. The tensors are ``[batch, head, token, :]``."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    options: dict[str, Any]


# A call finds the step that it belongs to here, since not all models pass keywords down.
_attend: ContextVar[Callable[[AttentionCall], Tensor]] = ContextVar("attend")


def register() -> None:
    transformers.AttentionInterface.register(SERVING, _attention_interface)
    transformers.AttentionInterface.register(PROBING, _attention_interface)
    transformers.AttentionMaskInterface.register(PROBING, _window_as_mask)


@contextmanager
def attending(attend: Callable[[AttentionCall], Tensor]) -> Iterator[None]:
    """Within this block, ``attend`` answers each layer, with ``[batch, token, head, :]``."""
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def find_decoder(model: Any) -> Any:
    """All of the model but its head."""
    decoder = model.get_decoder()
    if decoder is not model and isinstance(decoder, transformers.PreTrainedModel):
        return decoder
    return next(each for each in model.children() if isinstance(each, transformers.PreTrainedModel))


def _attention_interface(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    attend = _attend.get()
    return attend(AttentionCall(query, key, value, attention_mask, options)), None


def _window_as_mask(*_: Any, local_size: int | None = None, **__: Any) -> Tensor:
    return torch.full((1, 1, 1, 1), local_size or 0)
