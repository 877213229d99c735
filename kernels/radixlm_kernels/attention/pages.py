"""Lists rows' slots end to end on the device, which is how FlashInfer takes them as pages."""

import triton
import triton.language as tl
from torch import Tensor

BLOCKS_PER_SPAN = 4


def gather_pages(table: Tensor, rows: Tensor, bounds: Tensor, pages: Tensor) -> None:
    """Fill ``pages[bounds[i]:bounds[i + 1]]`` from the start of ``table[rows[i]]``."""
    grid = (len(rows), BLOCKS_PER_SPAN)
    _gather_pages[grid](table, rows, bounds, pages, table_width=table.stride(0), BLOCK=1024)


@triton.jit(do_not_specialize=["table_width"], do_not_specialize_on_alignment=["rows", "bounds"])
def _gather_pages(
    table: tl.tensor,
    rows: tl.tensor,
    bounds: tl.tensor,
    pages: tl.tensor,
    table_width: int,
    BLOCK: tl.constexpr,
) -> None:
    span = tl.program_id(0)
    first = tl.load(bounds + span)
    length = tl.load(bounds + span + 1) - first
    row = table + tl.load(rows + span).to(tl.int64) * table_width
    start = tl.program_id(1) * BLOCK
    while start < length:
        at = start + tl.arange(0, BLOCK)
        tl.store(pages + first + at, tl.load(row + at, at < length), at < length)
        start += tl.num_programs(1) * BLOCK
