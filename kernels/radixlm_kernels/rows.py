"""`reference.move_rows` in Triton: one launch, however many tensors there are."""

from functools import lru_cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .arrays import ceil_div, offsets

LARGEST_BLOCK = 1024


def move_rows(tensors: list[Tensor], slots: Tensor, buffer: Tensor, to_buffer: bool) -> None:
    widths = tuple(tensor.shape[1] for tensor in tensors)
    addresses = tuple(map(Tensor.data_ptr, tensors))  # They change when an engine sleeps.
    widest = max(widths)
    block = min(triton.next_power_of_2(widest), LARGEST_BLOCK)
    _move_rows[(len(slots), len(tensors), ceil_div(widest, block))](
        _table(addresses, widths, buffer.device),
        slots,
        buffer,
        WIDTH=buffer.shape[1],
        BLOCK=block,
        TO_BUFFER=to_buffer,
    )


@lru_cache
def _table(addresses: tuple[int, ...], widths: tuple[int, ...], device: torch.device) -> Tensor:
    """Kept on the device: an upload just before a launch would wait for the next rows' transfer."""
    first_columns = offsets(np.array(widths))[:-1].tolist()
    return torch.tensor(list(zip(addresses, widths, first_columns, strict=True)), device=device)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _move_rows(
    table: tl.tensor,
    slots: tl.tensor,
    buffer: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TO_BUFFER: tl.constexpr,
) -> None:
    """Copy one block of one tensor's row. ``table`` has its address, width and first column."""
    row = tl.program_id(0).to(tl.int64)
    record = table + 3 * tl.program_id(1)
    tensor = tl.load(record).to(buffer.dtype)
    width = tl.load(record + 1)
    columns = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    in_tensor = tensor + tl.load(slots + row) * width + columns
    in_buffer = buffer + row * WIDTH + tl.load(record + 2) + columns
    if TO_BUFFER:
        tl.store(in_buffer, tl.load(in_tensor, inside), inside)
    else:
        tl.store(in_tensor, tl.load(in_buffer, inside), inside)
