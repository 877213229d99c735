"""Threads that end the core when something that it waits for has died: a rank, or the GPU."""

import time
from contextlib import suppress
from multiprocessing.connection import wait

import msgspec

from ..common.messages import Failed
from ..common.processes import STALL_SECONDS, TICK_SECONDS, exit_cause
from .link import Link
from .ranks import Follower
from .runner import ModelRunner

# A step's work at this rate is allowed on top of STALL_SECONDS. Any GPU that torch takes is faster.
SLOWEST_FLOPS = 5e12


def watch_followers(link: Link, followers: list[Follower]) -> None:
    """Fail with the first follower that speaks or hangs up. One says nothing but its last words."""
    ready = wait([follower.connection for follower in followers])
    follower = next(follower for follower in followers if follower.connection in ready)
    try:
        cause = msgspec.msgpack.decode(follower.connection.recv_bytes(), type=Failed).cause
    except (EOFError, OSError):
        cause = exit_cause(follower.process)
    link.fail(f"Rank {follower.rank}: {cause}")


def watch_device(link: Link, runner: ModelRunner) -> None:
    """Fail if the GPU stays in one step for too long.

    The frontend cannot see that: a thread that waits for a hung GPU spins, and so looks busy.
    """
    watched = None
    seconds = 0.0
    with suppress(RuntimeError):  # A CUDA error, which the main thread will report.
        while True:
            time.sleep(TICK_SECONDS)
            steps = runner.latest
            if not steps or steps is not watched or runner.is_idle():
                watched = steps
                seconds = 0.0
                continue
            seconds += TICK_SECONDS
            flops = sum(step.flops(runner.model.spec) for step in steps)
            overdue = seconds - STALL_SECONDS
            if overdue > 0 and overdue * SLOWEST_FLOPS >= flops:
                link.fail(f"The GPU has stalled: it has not ended a step in {seconds:g} s.")
