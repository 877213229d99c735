"""`radixlm batch`: runs a file in OpenAI's batch format, without HTTP.

Each line of the input gets one record in the output, which holds its result or its error.
"""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import orjson
from tqdm import tqdm

from ..api.anthropic.messages import messages_call
from ..api.body import parse_json
from ..api.errors import ApiError
from ..api.json_pieces import encode
from ..api.openai.chat import chat_call
from ..api.openai.completions import completion_call
from ..api.responses.create import response_call
from ..api.service import Json, Service, has_images
from ..common.config import EngineConfig
from ..common.errors import GenerationError, RequestError
from ..frontend.frontend import Frontend
from .batch_files import Line, keep_finished, open_alone, read_lines, was_replaced

ROUTES = {
    "/v1/chat/completions": chat_call,
    "/v1/completions": completion_call,
    "/v1/responses": response_call,
    "/v1/messages": messages_call,
}
# The lines in the engine at once, for each row that it can run: enough for it to sort by prefix.
LINES_PER_ROW = 4


def run_batch(config: EngineConfig, source: Path, target: Path, model_name: str | None) -> int:
    """Run the lines of ``source`` that ``target`` has no result for. Returns how many failed."""
    lines = read_lines(source)
    if target.exists() and target.samefile(source):
        raise RequestError(f"{target} is the input file. Choose another output file.")

    with ExitStack() as files:
        output = files.enter_context(open_alone(target))
        finished_ids = keep_finished(target, lines, model_name or config.model)
        if was_replaced(output, target):  # Resuming rewrote it, and the lock is on the old file.
            output = files.enter_context(open_alone(target))
        failed = _run_unfinished(config, model_name, lines, finished_ids, output)

    if failed or not config.quiet:
        earlier = f" ({len(finished_ids)} from an earlier run)" if finished_ids else ""
        print(f"{target}: {len(lines) - failed} results{earlier}, {failed} errors", file=sys.stderr)
    return failed


def _run_unfinished(
    config: EngineConfig,
    model_name: str | None,
    lines: list[Line],
    finished_ids: set[str],
    output: BinaryIO,
) -> int:
    """Start an engine, if any line is left to run. Returns how many failed."""
    finished = [line for line in lines if line.id in finished_ids]
    unfinished = [line for line in lines if line.id not in finished_ids]
    if not unfinished:
        return 0
    service = Service(Frontend(config), model_name)
    service.responses.most_bytes = 0  # No line can know another's id, so nothing is stored.
    owners = _custom_id_owners(finished + unfinished)  # A finished line keeps its custom_id.
    with tqdm(total=len(lines), initial=len(finished), unit=" lines", disable=config.quiet) as bar:
        batch = Batch(service, owners, output, bar)
        asyncio.run(batch.run(unfinished))
    return batch.failed


def _custom_id_owners(lines: list[Line]) -> dict[str, int]:
    """For each custom_id, the number of the first of ``lines`` that has it."""
    owners: dict[str, int] = {}
    for line in lines:
        try:
            custom_id = parse_json(line.data).get("custom_id")
        except RequestError:  # Running the line will report it.
            continue
        if isinstance(custom_id, str):
            owners.setdefault(custom_id, line.number)
    return owners


class Batch:
    """Runs many lines at once, and writes each one's record as soon as it ends."""

    def __init__(
        self,
        service: Service,
        custom_id_owners: dict[str, int],
        output: BinaryIO,
        progress: "tqdm[Any]",
    ) -> None:
        self._service = service
        self._custom_id_owners = custom_id_owners
        self._output = output
        self._progress = progress
        self.failed = 0

    async def run(self, lines: list[Line]) -> None:
        remaining = iter(lines)  # shared by all the tasks
        tasks = LINES_PER_ROW * self._service.frontend.limits.max_running
        await asyncio.gather(*(self._run_in_turn(remaining) for _ in range(tasks)))

    async def _run_in_turn(self, lines: Iterator[Line]) -> None:
        for line in lines:
            record = await self._run_line(line)
            if record["error"] is not None:
                self.failed += 1
            self._output.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))
            self._output.flush()
            self._progress.update()

    async def _run_line(self, line: Line) -> Json:
        """Return a line's record. The id must come first: resuming knows a cut record by it."""
        record: Json = {"id": line.id, "custom_id": None, "response": None, "error": None}
        try:
            request = parse_json(line.data)
            record["custom_id"] = request.get("custom_id")
            self._check(request, line)
            body = await self._generate(request)
        except (ApiError, RequestError, GenerationError) as cause:
            record["error"] = _describe_error(cause, line)
        else:
            record["response"] = {"status_code": 200, "request_id": line.id, "body": body}
        return record

    def _check(self, request: Json, line: Line) -> None:
        """Check the fields around a request's body. Its route checks the body itself."""
        custom_id = request.get("custom_id")
        if not isinstance(custom_id, str):
            raise RequestError("custom_id must be a string", "custom_id")
        owner = self._custom_id_owners[custom_id]
        if owner != line.number:
            raise RequestError(f"custom_id is used on line {owner}", "custom_id")
        if request.get("method") not in ("POST", None):
            raise RequestError("method must be POST", "method")
        url = request.get("url")
        if not isinstance(url, str) or url not in ROUTES:
            raise RequestError(f"url must be one of {', '.join(ROUTES)}", "url")
        if not isinstance(request.get("body"), dict):
            raise RequestError("body must be an object", "body")

    async def _generate(self, request: Json) -> object:
        """Return the body that the request's route would answer with."""
        prepare = ROUTES[request["url"]]
        if has_images(request["body"]):  # The other lines go on meanwhile.
            call = await asyncio.to_thread(prepare, self._service, request["body"])
        else:
            call = prepare(self._service, request["body"])
        if call.stream:
            raise RequestError("stream cannot be used in a batch", "stream")
        mailbox = self._service.frontend.core.submit(call.choices)
        reply = call.writer.whole(await mailbox.get_async(whole=True))
        return orjson.Fragment(b"".join(encode(reply)))


def _describe_error(cause: ApiError | RequestError | GenerationError, line: Line) -> Json:
    error = ApiError.of(cause).body()["error"]
    return {
        "code": error["code"] or error["type"],
        "message": f"Line {line.number}: {cause}",
        "param": error["param"],
        "line": line.number,
    }
