"""What a worker process does from its first message to its last."""

import gc
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

import msgspec
import torch

from ..common.errors import StartupError
from ..common.messages import Abort, Progress, Query, Release, Reply, Submit, ToCore, with_files
from .device import measure_device
from .link import Link
from .parallel import follow
from .profiler import Profiler
from .ranks import spawn_followers
from .start import Start
from .startup import Core, Rank, start_core
from .watchers import watch_device, watch_followers

LEASE_CHECK_SECONDS = 1  # An idle core still takes a step so often, in which leases expire.
LAST_WORDS_SECONDS = 1  # how long to wait for a rank's own account of a failure


def run(connection: Connection) -> None:
    """Serve as the core or as another rank. Whatever ends it is sent as a `Failed`."""
    link = Link(connection)
    followers_watcher = None
    try:
        start = msgspec.msgpack.decode(connection.recv_bytes(), type=Start)
        with torch.inference_mode():
            if start.rank > 0:
                _serve_as_follower(start, connection)
            followers = spawn_followers(start)
            if followers:
                followers_watcher = _in_thread(watch_followers, link, followers)
            core = start_core(start, [follower.connection for follower in followers])
            if core.runner.device.type == "cuda":
                _in_thread(watch_device, link, core.runner)
            gc.freeze()  # A full collection over torch's objects would stall the GPU for long.
            link.send(core.ready)
            CoreService(link, core).serve()
    except StartupError as error:
        link.fail(str(error))
    except Exception as error:
        if followers_watcher:
            # If a rank has died, this error is only the echo of that.
            followers_watcher.join(LAST_WORDS_SECONDS)
        if not isinstance(error, EOFError | ConnectionError):
            traceback.print_exc()
        link.fail(f"The core process failed with {type(error).__name__}: {error}")


def _serve_as_follower(start: Start, leader: Connection) -> None:
    rank = Rank(start)
    runner, _ = rank.load()
    assert rank.ranks is not None
    gc.freeze()
    follow(runner, rank.ranks, leader)


def _in_thread(watch: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=watch, args=arguments, daemon=True)
    thread.start()
    return thread


class CoreService:
    """The core's main loop: take the frontend's messages, run a step, send the news."""

    def __init__(self, link: Link, core: Core) -> None:
        self._link = link
        self._loop = core.loop
        self._runner = core.runner
        self._profiler = Profiler(core.runner.device)

    def serve(self) -> None:
        """Run until the frontend hangs up, which raises EOFError."""
        connection = self._link.connection
        loop = self._loop
        decoder = msgspec.msgpack.Decoder(list[ToCore])
        reported = loop.scheduler.stats()
        while True:
            # One list of messages a step, so that a flood cannot stall the running requests.
            if connection.poll(0 if loop.busy else LEASE_CHECK_SECONDS):
                for message in decoder.decode(connection.recv_bytes()):
                    self._handle(message)
            updates = loop.step()
            stats = loop.scheduler.stats()
            if updates or stats != reported:
                self._link.send(Progress(updates, stats, loop.scheduler.take_queue_seconds()))
                reported = stats

    def _handle(self, message: ToCore) -> None:
        match message:
            case Submit(jobs, grammars, heavy, files):
                for job in jobs:
                    grammar = grammars[job.grammar] if job.grammar else None
                    self._loop.add(with_files(job, files), grammar, heavy=job.grammar in heavy)
            case Abort(ids):
                for job_id in ids:
                    self._loop.abort(job_id)
            case Release(leases):
                self._loop.scheduler.end_leases(leases)
            case Query():
                try:
                    reply = Reply(message.id, self._answer(message))
                except (RuntimeError, OSError, ValueError) as error:
                    reply = Reply(message.id, error=str(error))
                self._link.send(reply)

    def _answer(self, query: Query) -> object:
        match query.command:
            case "flush_cache":
                return self._loop.scheduler.flush()
            case "measure_device":
                model = self._runner.model
                return measure_device(model.kernels.linear, model.dtype, model.device)
            case "count_experts":
                by_layer = [layer.usage() for layer in self._runner.model.experts]
                return [sum(counts) for counts in zip(*by_layer, strict=True)]
            case "lay_out_image":
                if self._runner.images is None:
                    raise ValueError("the core has restarted without its vision tower")
                width, height = map(int, query.argument.split())
                return self._runner.images.tower.sight.lay_out(width, height)
            case "start_profile":
                self._profiler.start()
            case "stop_profile":
                self._profiler.stop(query.argument)
        return None
