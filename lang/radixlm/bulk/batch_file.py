"""A batch's checkpoint: a file of JSON lines that only ever grows.

    {"format": "radixlm-checkpoint", "version": 1}
    {"job": FINGERPRINT}             what wrote the states that follow
    {"item": KEY, "state": STATE}    in the order in which they ended

Every later release must resume from it: tests/release has a sample.
"""

import fcntl
import json
import logging
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from ..ir import Json
from ..state import State
from .fingerprint import Fingerprint

FORMAT = "radixlm-checkpoint"
VERSION = 1
HEADER = json.dumps({"format": FORMAT, "version": VERSION}).encode() + b"\n"
LONGEST_HEADER = 4096  # bytes
# A line outlives a kill as soon as it is written. Only a sync makes it outlive a power cut.
SYNC_SECONDS = 5

logger = logging.getLogger("radixlm")


class BatchFile:
    """An open checkpoint. It keeps in memory only where each state lies."""

    def __init__(self, path: Path, job: Fingerprint, *, allow_changes: bool) -> None:
        self.path = path
        self._job = job
        self._offsets: dict[str, int] = {}  # of the states that no item has claimed, by key
        self._jobs: list[Fingerprint] = []  # those that wrote states
        self._job_is_written = False
        self._synced_at = time.monotonic()

        with ExitStack() as stack:
            self._appender = stack.enter_context(path.open("ab"))
            self._reader = stack.enter_context(path.open("rb"))
            self._lock()
            whole_bytes = self._read()
            self._check_job(allow_changes)
            # Only now is the file known to be ours to change.
            self._appender.truncate(whole_bytes)
            if not whole_bytes:
                self._append(HEADER)
            self._files = stack.pop_all()
        # In a thread, a write holds up no request, and Ctrl-C cannot land in the middle of it.
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="radixlm-checkpoint")

    # Opening

    def _lock(self) -> None:
        try:
            fcntl.flock(self._appender, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(
                f"Another batch is using {self.path}. Let it end, or close its generator."
            ) from None
        except OSError as error:  # Some network file systems have no locks.
            logger.warning("%s cannot be locked against a second batch: %s", self.path, error)

    def _read(self) -> int:
        """Find the states. Gives the file's length without a last line that was cut short."""
        header = self._reader.readline(LONGEST_HEADER)
        if header != HEADER and HEADER.startswith(header):
            return 0
        self._check_header(header)

        offset = len(header)
        job = None
        damaged = 0
        for line in self._reader:
            if not line.endswith(b"\n"):
                break
            match _parse(line):
                case {
                    "job": {"python": python, "by_bytecode": dict(one), "by_source": dict(other)}
                }:
                    job = Fingerprint(python, one, other)
                case {"item": str(key), "state": _} if job:
                    self._offsets[key] = offset
                    if job not in self._jobs:
                        self._jobs.append(job)
                case _:
                    damaged += 1
                    if not line.startswith(b'{"item"'):  # It may have been the next states' job.
                        job = None
            offset += len(line)
        if damaged:
            logger.warning("%s has %d lines that cannot be used", self.path, damaged)
        return offset

    def _check_header(self, line: bytes) -> None:
        header = _parse(line)
        if header.get("format") != FORMAT or not line.endswith(b"\n"):
            raise ValueError(f"{self.path} is not a checkpoint of run_batch. Name another file.")
        if header.get("version") != VERSION:
            raise ValueError(
                f"{self.path} is a checkpoint of version {header.get('version')!r}, and this "
                f"release reads version {VERSION}. Upgrade radixlm."
            )

    def _check_job(self, allow_changes: bool) -> None:
        changes = {name for earlier in self._jobs for name in self._job.changes_from(earlier)}
        if not changes:
            return
        problem = f"{self.path} holds states from before a change to {', '.join(sorted(changes))}"
        if not allow_changes:
            raise ValueError(
                f"{problem}. Delete it to start again, or pass allow_changes=True to keep them."
            )
        logger.warning("%s. They are kept.", problem)

    # Reading

    def claim(self, key: str) -> int | None:
        """Where an item's state lies, if the file had one when it was opened."""
        return self._offsets.pop(key, None)

    @property
    def unclaimed(self) -> int:
        return len(self._offsets)

    def load(self, offset: int) -> State:
        self._reader.seek(offset)
        record = _parse(self._reader.readline())
        return State.from_json(json.dumps(record["state"]))

    # Writing

    def save_when_ended(self, key: str, state: State) -> Future[None]:
        """Have a state written as soon as it ends, unless it fails. The future ends after that."""
        saved = Future[None]()

        def save() -> None:
            try:
                if state.error() is None:
                    self._write(key, state)
            except Exception as error:
                saved.set_exception(error)
            else:
                saved.set_result(None)

        def hand_to_writer() -> None:
            try:
                self._writer.submit(save)
            except RuntimeError as error:  # The batch has been stopped, or Python is ending.
                saved.set_exception(error)

        state._run.ended.then(hand_to_writer)
        return saved

    def _write(self, key: str, state: State) -> None:
        line = _line({"item": key, "state": json.loads(state.to_json())})
        if not self._job_is_written:
            self._append(_line({"job": self._job._asdict()}))
            self._job_is_written = True
        self._append(line)

    def _append(self, line: bytes) -> None:
        self._appender.write(line)
        self._appender.flush()
        if time.monotonic() > self._synced_at + SYNC_SECONDS:
            self._sync()

    def _sync(self) -> None:
        os.fsync(self._appender.fileno())
        self._synced_at = time.monotonic()

    def close(self) -> None:
        """Write the states that have ended, and let go of the file."""
        with self._files:
            self._writer.shutdown()
            self._sync()


def _line(record: Json) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _parse(line: bytes) -> Json:
    """A line's object, which is empty if the line is damaged."""
    with suppress(ValueError):
        record = json.loads(line)
        if isinstance(record, dict):
            return record
    return {}
