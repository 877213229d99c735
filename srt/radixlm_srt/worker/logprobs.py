"""Log-probabilities: computed on the device, read on the host a step later."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..common.outputs import Logprob

ROWS_AT_ONCE = 128  # bounds the float32 temporaries, each a vocabulary wide
LOWEST = -9999.0  # stands for -inf, which JSON cannot carry


class Wanted(NamedTuple):
    """Whom a row of logits is scored for."""

    job_id: int
    alternatives: int  # how many of the likeliest tokens to report


class Scores(NamedTuple):
    """Rows of logprobs on their way to the host. Each has the scored token, then the likeliest."""

    wanted: list[Wanted]
    ids: Tensor
    values: Tensor

    def read(self) -> list[tuple[int, Logprob]]:
        """Each row's job id and logprob. The step must have ended."""
        rows = zip(self.wanted, self.ids.tolist(), self.values.tolist(), strict=True)
        logprobs = []
        for (job_id, alternatives), (token, *top_ids), (value, *top_values) in rows:
            top = list(zip(top_ids[:alternatives], top_values[:alternatives], strict=True))
            logprobs.append((job_id, Logprob(token, value, top)))
        return logprobs


def to_host(tensor: Tensor) -> Tensor:
    """Queue a copy. From a GPU, the result is not valid until the stream has reached it."""
    return tensor.to("cpu", non_blocking=True)


def score(logits: Tensor, tokens: Tensor, wanted: list[Wanted]) -> Scores:
    """Score one token in each row of logits, with as many alternatives as any row wants."""
    logprobs = torch.log_softmax(logits, 1, dtype=torch.float32)
    ids = tokens.long().clamp(min=0).unsqueeze(1)  # A failed draw is negative.
    most_wanted = max(alternatives for _, alternatives in wanted)
    top = min(most_wanted, logits.shape[1])
    if top:
        ids = torch.cat([ids, logprobs.topk(top).indices], 1)
    values = logprobs.gather(1, ids).clamp(min=LOWEST)
    return Scores(wanted, to_host(ids), to_host(values))
