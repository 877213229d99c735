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

# Newer versions of torch have it under the first name.
ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class Follower(NamedTuple):
    """A rank other than 0, as the core sees it."""

    rank: int
    process: "Popen[bytes]"
    connection: Connection


def spawn_followers(start: Start) -> list[Follower]:
    """Start ranks 1 and up. They share this process's group, so that one signal ends them all."""
    followers = []
    for rank in range(1, start.config.tp):
        process, connection = spawn_worker(own_session=False)
        followers.append(Follower(rank, process, connection))
    # A send may block until its rank has loaded torch, so all are spawned first.
    quiet = replace(start.config, quiet=True)
    for follower in followers:
        own_start = msgspec.structs.replace(start, config=quiet, rank=follower.rank)
        follower.connection.send_bytes(msgspec.msgpack.encode(own_start))
    return followers


class Ranks:
    """This process's place among the ranks. Each must make the same calls, in the same order."""

    def __init__(self, rank: int, size: int, device: torch.device, rendezvous: Path) -> None:
        self.rank = rank
        self.size = size
        self.backend = "nccl" if device.type == "cuda" else "gloo"
        # Keep to the loopback: ranks are on one machine, and their sockets take any caller.
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
        dist.init_process_group(self.backend, f"file://{rendezvous}", rank=rank, world_size=size)

    def sum(self, x: Tensor) -> None:
        dist.all_reduce(x)

    def join(self, x: Tensor) -> Tensor:
        """Every rank's columns, side by side."""
        shares = x.new_empty(self.size, *x.shape)
        ALL_GATHER(shares.flatten(0, 1), x)
        return shares.transpose(0, 1).flatten(1)

    def broadcast(self, x: Tensor) -> None:
        """Replace ``x`` by rank 0's."""
        dist.broadcast(x, 0)

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value. It blocks, so it is never for a step."""
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values
