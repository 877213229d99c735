"""What a worker process does from its first message to its last."""

import gc
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from selectors import EVENT_READ, DefaultSelector

import msgspec
import torch

from ..common.errors import StartupError
from ..common.messages import (
    Abort,
    Change,
    Progress,
    Query,
    Release,
    Reply,
    Submit,
    ToCore,
    with_files,
)
from ..models.adapters.spec import AdapterSpec
from .changes import Changes
from .device import measure_device
from .link import Link
from .parallel import Leader, follow
from .profiler import Profiler
from .ranks import spawn_followers
from .start import Start
from .startup import Core, Rank, start_core
from .watchers import watch_device, watch_followers

LEASE_CHECK_SECONDS = 1  # An idle core still takes a step so often, in which leases expire.
LAST_WORDS_SECONDS = 1  # how long to wait for a rank's own account of a failure
YOUNG_OBJECTS = 10_000  # between collections: more than a step makes, so that its own are gone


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
            gc.set_threshold(YOUNG_OBJECTS)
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
    follow(runner, rank.ranks, Changes(runner, rank.load_again, rank.ranks), leader)


def _in_thread(watch: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=watch, args=arguments, daemon=True)
    thread.start()
    return thread


def _keeps_order(message: ToCore) -> bool:
    """Most queries may pass a held job. One that changes an adapter would change that job's."""
    return not isinstance(message, Query) or message.command in ("load_lora", "unload_lora")


class CoreService:
    """The core's main loop: take the frontend's messages, run a step, send the news."""

    def __init__(self, link: Link, core: Core) -> None:
        self._link = link
        self._loop = core.loop
        self._runner = core.runner
        self._adapters = core.adapters
        self._changes = core.changes
        # A change that waits for the jobs before it to end, and then the messages that followed it.
        self._held: list[ToCore] = []
        self._profiler = Profiler(core.runner.device)

    def serve(self) -> None:
        """Run until the frontend hangs up, which raises EOFError."""
        connection = self._link.connection
        selector = DefaultSelector()  # `Connection.poll` would make one for every step.
        selector.register(connection, EVENT_READ)
        loop = self._loop
        decoder = msgspec.msgpack.Decoder(list[ToCore])
        reported = loop.scheduler.stats()
        wait = LEASE_CHECK_SECONDS
        while True:
            # One list of messages a step, so that a flood cannot stall the running requests.
            if selector.select(wait):
                for message in decoder.decode(connection.recv_bytes()):
                    self._take(message)
            updates = loop.step()
            stats = loop.scheduler.stats()
            if updates or stats != reported:
                self._link.send(Progress(updates, stats, loop.scheduler.take_queue_seconds()))
                reported = stats
            if self._held and not loop.busy:
                self._make_change()
                wait = 0  # The next step reports what the change did to the counts.
            else:
                wait = 0 if loop.busy else LEASE_CHECK_SECONDS

    def _take(self, message: ToCore) -> None:
        """Handle a message, unless it must wait for a change."""
        must_wait = isinstance(message, Change) or (bool(self._held) and _keeps_order(message))
        if must_wait:
            self._held.append(message)
        # An abort or a release may be for a job on either side of the change, so it is done twice.
        if not must_wait or isinstance(message, Abort | Release):
            self._handle(message)

    def _make_change(self) -> None:
        change, *later = self._held
        assert isinstance(change, Change)
        self._held.clear()
        if isinstance(self._loop.runner, Leader):
            self._loop.runner.announce(change)
        refusal = self._changes.make(change)
        if not refusal and change.action != "wake":
            self._loop.scheduler.flush()
        self._link.send(Reply(change.id, error=refusal))
        for message in later:
            self._take(message)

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
            case "load_lora":
                assert self._adapters is not None
                name, adapter = msgspec.json.decode(query.argument, type=tuple[str, AdapterSpec])
                self._adapters.load(name, adapter)
            case "unload_lora":
                assert self._adapters is not None
                self._adapters.unload(query.argument)
            case "start_profile":
                self._profiler.start()
            case "stop_profile":
                self._profiler.stop(query.argument)
        return None
