"""The core process. It talks over the socket that it inherits, and ends when that closes."""

import gc
import signal
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

import msgspec
import torch

from ..core.loop import Core
from ..errors import StartupError
from ..messages import Abort, Call, Failed, FromCore, Progress, Release, Reply, Start, Submit, ToCore
from .device import measure_device
from .profiler import Profiler
from .runner import ModelRunner
from .startup import start_core


def send(connection: Connection, message: FromCore) -> None:
    connection.send_bytes(msgspec.msgpack.encode(message))


def serve(connection: Connection, core: Core, runner: ModelRunner) -> None:
    decoder, profiler, scheduler = msgspec.msgpack.Decoder(list[ToCore]), Profiler(runner.device), core.scheduler
    reported = scheduler.stats()
    while True:
        # One message a step at most, so that a flood of them cannot stall the requests that are running.
        if not core.busy or connection.poll():
            for message in decoder.decode(connection.recv_bytes()):
                match message:
                    case Submit(jobs, grammars):
                        for job in jobs:
                            core.add(job, job.grammar and grammars[job.grammar])
                    case Abort(ids):
                        for job_id in ids:
                            core.abort(job_id)
                    case Release(leases):
                        scheduler.end_leases(leases)
                    case Call():
                        send(connection, answer(message, core, runner, profiler))
        updates, stats = core.step(), scheduler.stats()
        if updates or stats != reported:
            send(connection, Progress(updates, stats))
            reported = stats


def answer(call: Call, core: Core, runner: ModelRunner, profiler: Profiler) -> Reply:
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


def main(connection: Connection) -> int:
    try:
        with torch.inference_mode():
            core, runner, ready = start_core(msgspec.msgpack.decode(connection.recv_bytes(), type=Start))
            gc.freeze()  # A full collection over torch's objects would stall the GPU for many steps.
            send(connection, ready)
            serve(connection, core, runner)
    except (EOFError, ConnectionError):
        return 0
    except Exception as error:
        cause = str(error)
        if not isinstance(error, StartupError):
            traceback.print_exc()
            cause = f"The core process failed with {type(error).__name__}: {error}"
        with suppress(OSError):
            send(connection, Failed(cause))
    return 1


if __name__ == "__main__":
    # A service manager signals every process. The server drains first, and then ends this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(main(Connection(int(sys.argv[1]))))
