"""The processes of a tensor-parallel engine, and the collectives among them."""

import os
import sys
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import Popen
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from ..common.processes import spawn_worker
from .start import Start

ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch has renamed it


class Follower(NamedTuple):
    rank: int
    process: "Popen[bytes]"
    connection: Connection


def spawn_followers(start: Start) -> list[Follower]:
    """Ranks 1 and up. They share this process's group, so that one signal ends them all."""
    followers = [Follower(rank, *spawn_worker(own_session=False)) for rank in range(1, start.config.tp)]
    config = replace(start.config, quiet=True)
    for rank, _, connection in followers:
        connection.send_bytes(msgspec.msgpack.encode(msgspec.structs.replace(start, config=config, rank=rank)))
    return followers


class Ranks:
    """This process's place among the ranks. Each must make the same calls, in the same order."""

    def __init__(self, rank: int, size: int, device: torch.device, rendezvous: Path) -> None:
        self.rank, self.size = rank, size
        for backend in ("GLOO", "NCCL"):  # Ranks are on one machine, and their sockets take any caller.
            os.environ.setdefault(f"{backend}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        self.backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(self.backend, f"file://{rendezvous}", rank=rank, world_size=size)

    def sum(self, x: Tensor) -> None:
        dist.all_reduce(x)

    def join(self, x: Tensor) -> Tensor:
        """Every rank's columns, side by side."""
        parts = x.new_empty(self.size, *x.shape)
        ALL_GATHER(parts.flatten(0, 1), x)
        return parts.transpose(0, 1).flatten(1)

    def broadcast(self, x: Tensor) -> None:
        dist.broadcast(x, 0)

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value. It blocks, so it is for the start alone."""
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values
