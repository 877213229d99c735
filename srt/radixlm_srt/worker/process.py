"""What a worker process does from its first message to its last."""

import gc
import os
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import NoReturn

import msgspec
import torch

from ..common.errors import StartupError
from ..common.messages import (
    Abort,
    Failed,
    FromCore,
    Progress,
    Query,
    Release,
    Reply,
    Submit,
    ToCore,
)
from ..common.processes import STALL_SECONDS, TICK_SECONDS, exit_cause
from ..scheduler.loop import StepLoop
from .device import measure_device
from .parallel import follow
from .profiler import Profiler
from .ranks import Follower, spawn_followers
from .runner import ModelRunner
from .start import Start
from .startup import start_core, start_rank

LEASE_CHECK_SECONDS = 1  # An idle core still takes a step so often, in which leases expire.
SLOWEST_FLOPS = 5e12  # A step may take this long beyond STALL_SECONDS. Any GPU that torch supports is faster.


class Link:
    """To the process that started this one. Any thread may send."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self._lock = connection, threading.Lock()

    def send(self, message: FromCore) -> None:
        with self._lock:
            self.connection.send_bytes(msgspec.msgpack.encode(message))

    def fail(self, cause: str) -> NoReturn:
        """The main thread may be stuck in the device or in a collective, so nothing is unwound."""
        with suppress(OSError):
            self.send(Failed(cause))
        os._exit(1)


def run(connection: Connection) -> None:
    link, watcher = Link(connection), None
    try:
        start = msgspec.msgpack.decode(connection.recv_bytes(), type=Start)
        with torch.inference_mode():
            if start.rank:
                runner, ranks, _ = start_rank(start)
                assert ranks is not None
                gc.freeze()
                follow(runner, ranks, connection)
            if followers := spawn_followers(start):
                (watcher := threading.Thread(target=_watch_followers, args=(link, followers), daemon=True)).start()
            core, runner, ready = start_core(start, [follower.connection for follower in followers])
            if runner.device.type == "cuda":
                threading.Thread(target=watch_device, args=(link, runner), daemon=True).start()
            gc.freeze()  # A full collection over torch's objects would stall the GPU for many steps.
            link.send(ready)
            _serve(link, core, runner)
    except StartupError as error:
        link.fail(str(error))
    except Exception as error:
        if watcher:
            watcher.join(1)  # If a rank has died, this error is only the echo of that.
        if not isinstance(error, EOFError | ConnectionError):
            traceback.print_exc()
        link.fail(f"The core process failed with {type(error).__name__}: {error}")


def _watch_followers(link: Link, followers: list[Follower]) -> None:
    """A follower says nothing but its last words."""
    ready = wait([follower.connection for follower in followers])
    rank, process, connection = next(follower for follower in followers if follower.connection in ready)
    try:
        cause = msgspec.msgpack.decode(connection.recv_bytes(), type=Failed).cause
    except (EOFError, OSError):
        cause = exit_cause(process)
    link.fail(f"Rank {rank}: {cause}")


def watch_device(link: Link, runner: ModelRunner) -> None:
    """A thread that waits for a hung GPU spins, so from outside it looks busy."""
    last, seconds = None, 0.0
    with suppress(RuntimeError):  # A CUDA error, which the main thread will report.
        while True:
            time.sleep(TICK_SECONDS)
            plans = runner.latest
            last, seconds = plans, seconds + TICK_SECONDS if plans is last and not runner.is_idle() else 0
            overdue = seconds - STALL_SECONDS
            if overdue > 0 and overdue * SLOWEST_FLOPS >= sum(plan.flops(runner.model.config) for plan in plans):
                link.fail(f"The GPU has stalled: it has not ended a step in {seconds:g} s.")


def _serve(link: Link, core: StepLoop, runner: ModelRunner) -> None:
    decoder, profiler, scheduler = msgspec.msgpack.Decoder(list[ToCore]), Profiler(runner.device), core.scheduler
    reported = scheduler.stats()
    while True:
        # One message a step at most, so that a flood of them cannot stall the requests that are running.
        if link.connection.poll(0 if core.busy else LEASE_CHECK_SECONDS):
            for message in decoder.decode(link.connection.recv_bytes()):
                match message:
                    case Submit(jobs, grammars):
                        for job in jobs:
                            core.add(job, job.grammar and grammars[job.grammar])
                    case Abort(ids):
                        for job_id in ids:
                            core.abort(job_id)
                    case Release(leases):
                        scheduler.end_leases(leases)
                    case Query():
                        link.send(_answer(message, core, runner, profiler))
        updates, stats = core.step(), scheduler.stats()
        if updates or stats != reported:
            link.send(Progress(updates, stats))
            reported = stats


def _answer(call: Query, core: StepLoop, runner: ModelRunner, profiler: Profiler) -> Reply:
    value: object = None
    try:
        match call.command:
            case "flush_cache":
                value = core.scheduler.flush()
            case "start_profile":
                profiler.start()
            case "stop_profile":
                profiler.stop(call.argument)
            case "measure_device":
                value = measure_device(runner.model.kernels.linear, runner.model.dtype, runner.device)
    except (RuntimeError, OSError) as error:
        return Reply(call.id, error=str(error))
    return Reply(call.id, value)
