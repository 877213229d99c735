"""Log-probabilities: computed on the device, read on the host a step later."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..common.outputs import Logprob

ROWS_AT_ONCE = 128  # bounds the float32 temporaries, each a vocabulary wide
LOWEST = -9999.0  # stands for -inf, which JSON cannot carry


def to_host(tensor: Tensor) -> Tensor:
    """From a GPU, the result is not valid until the stream has reached this copy."""
    return tensor.to("cpu", non_blocking=True)


class Scores(NamedTuple):
    wanted: list[tuple[int, int]]  # for each row, its job's id and how many alternatives that asked for
    ids: Tensor  # [row, 0] is the scored token; the likeliest follow
    values: Tensor

    def read(self) -> list[tuple[int, Logprob]]:
        return [
            (job_id, Logprob(ids[0], values[0], list(zip(ids[1 : top + 1], values[1 : top + 1], strict=True))))
            for (job_id, top), ids, values in zip(self.wanted, self.ids.tolist(), self.values.tolist(), strict=True)
        ]


def score(logits: Tensor, tokens: Tensor, wanted: list[tuple[int, int]]) -> Scores:
    logprobs = torch.log_softmax(logits, 1, dtype=torch.float32)
    ids = tokens.long().clamp(min=0).unsqueeze(1)
    if top := min(max(top for _, top in wanted), logits.shape[1]):
        ids = torch.cat([ids, logprobs.topk(top).indices], 1)
    return Scores(wanted, to_host(ids), to_host(logprobs.gather(1, ids).clamp(min=LOWEST)))
