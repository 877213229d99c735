"""`radixlm batch`: runs a file in OpenAI's batch format, without HTTP."""

import asyncio
import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import orjson
from tqdm import tqdm

from ..api.body import parse_json
from ..api.errors import ApiError
from ..api.openai.chat import chat_call
from ..api.openai.completions import completion_call
from ..api.service import Json, Service
from ..common.config import EngineConfig
from ..common.errors import GenerationError, RequestError
from ..frontend.frontend import Frontend
from .batch_files import Line, keep_finished, read_lines

ROUTES = {"/v1/chat/completions": chat_call, "/v1/completions": completion_call}
LINES_PER_ROW = 4  # lines in the engine at once, for each row of its batch: enough for it to sort by prefix


def run_batch(config: EngineConfig, source: Path, target: Path, model_name: str | None) -> bool:
    """Whether any line failed."""
    lines = read_lines(source)
    if target.exists() and target.samefile(source):
        raise RequestError(f"{target} is the input file. Choose another output file.")
    with ExitStack() as files:
        output = files.enter_context(_open_alone(target))
        done = keep_finished(target, lines, model_name or config.model)
        if _was_replaced(output, target):
            output = files.enter_context(_open_alone(target))
        failed = 0
        if todo := [line for line in lines if line.id not in done]:
            service = Service(Frontend(config), model_name)
            with tqdm(total=len(lines), initial=len(done), unit=" lines", disable=config.quiet) as progress:
                batch = Batch(service, sorted(lines, key=lambda line: line.id not in done), output, progress)
                asyncio.run(batch.run(iter(todo)))
            failed = batch.failed
    if failed or not config.quiet:
        earlier = f" ({len(done)} from an earlier run)" if done else ""
        print(f"{target}: {len(lines) - failed} results{earlier}, {failed} errors", file=sys.stderr)
    return failed > 0


@contextmanager
def _open_alone(path: Path) -> Iterator[BinaryIO]:
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = _was_replaced(file, path)  # by a run that resumed between the opening and the lock
        except OSError as error:
            taken = isinstance(error, BlockingIOError)  # Some network file systems have no locks.
        if taken:
            raise RequestError(f"Another run is writing {path}. Wait for it, or choose another output file.")
        yield file


def _was_replaced(file: BinaryIO, path: Path) -> bool:
    return not os.path.samestat(os.fstat(file.fileno()), path.stat())


class Batch:
    def __init__(self, service: Service, lines: list[Line], output: BinaryIO, progress: "tqdm[Any]") -> None:
        """Of lines with one custom_id, the first in ``lines`` has it."""
        self._service, self._output, self._progress = service, output, progress
        self._first_lines = {_custom_id(line): line.number for line in reversed(lines)}
        self.failed = 0

    async def run(self, lines: Iterator[Line]) -> None:
        async def work() -> None:
            for line in lines:
                row = await self._row(line)
                self.failed += row["error"] is not None
                self._output.write(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE))
                self._output.flush()
                self._progress.update()

        await asyncio.gather(*(work() for _ in range(LINES_PER_ROW * self._service.frontend.limits.max_running)))

    async def _row(self, line: Line) -> Json:
        row: Json = {"id": line.id, "custom_id": None, "response": None, "error": None}
        try:
            request = parse_json(line.data)
            row["custom_id"] = request.get("custom_id")
            self._check(request, line)
            call = ROUTES[request["url"]](self._service, request["body"])
            if call.stream:
                raise RequestError("stream cannot be used in a batch", "stream")
            body = call.writer.whole(await self._service.frontend.core.submit(call.choices).get_async(whole=True))
        except (ApiError, RequestError, GenerationError) as cause:
            error = ApiError.of(cause).body()["error"]
            message, code = f"Line {line.number}: {cause}", error["code"] or error["type"]
            return row | {"error": {"code": code, "message": message, "param": error["param"], "line": line.number}}
        return row | {"response": {"status_code": 200, "request_id": line.id, "body": body}}

    def _check(self, request: Json, line: Line) -> None:
        custom_id, url = request.get("custom_id"), request.get("url")
        if not isinstance(custom_id, str):
            raise RequestError("custom_id must be a string", "custom_id")
        if (first := self._first_lines[custom_id]) != line.number:
            raise RequestError(f"custom_id is used on line {first}", "custom_id")
        if request.get("method") not in ("POST", None):
            raise RequestError("method must be POST", "method")
        if not isinstance(url, str) or url not in ROUTES:
            raise RequestError(f"url must be {' or '.join(ROUTES)}", "url")
        if not isinstance(request.get("body"), dict):
            raise RequestError("body must be an object", "body")


def _custom_id(line: Line) -> str | None:
    try:
        custom_id = parse_json(line.data).get("custom_id")
    except RequestError:
        return None
    return custom_id if isinstance(custom_id, str) else None
