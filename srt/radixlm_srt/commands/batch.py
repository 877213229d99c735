"""`radixlm batch`: runs a file in OpenAI's batch format, without HTTP.

Each line of the input gets one record in the output, which holds its result or its error.
"""

import asyncio
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
from ..api.service import Json, Service
from ..common.config import EngineConfig
from ..common.errors import GenerationError, RequestError
from ..frontend.frontend import Frontend
from .batch_cuts import CUT_SHORT, cut_short
from .batch_input import Line, read_lines
from .batch_output import Earlier, keep_finished, open_alone, was_replaced

ROUTES = {
    "/v1/chat/completions": chat_call,
    "/v1/completions": completion_call,
    "/v1/responses": response_call,
    "/v1/messages": messages_call,
}
# The lines in the engine at once, for each row that it can run: enough for it to sort by prefix.
LINES_PER_ROW = 4
IMAGE_WORD = b"image"  # In every API, the type of an image's part has it, however deep that lies.
TERMINATED = 128 + signal.SIGTERM  # the exit code that a shell gives for it


def run_batch(config: EngineConfig, source: Path, target: Path, model_name: str | None) -> int:
    """Run the lines of ``source`` that ``target`` has no result for. Returns how many failed."""
    with _exit_on_sigterm(), ExitStack() as files:
        lines = read_lines(source)
        if target.exists() and target.samefile(source):
            raise RequestError(f"{target} is the input file. Choose another output file.")
        output = files.enter_context(open_alone(target))
        earlier = keep_finished(target, lines, model_name or config.model, config.lora or ())
        if was_replaced(output, target):  # Resuming rewrote it, and the lock is on the old file.
            output = files.enter_context(open_alone(target))
        if earlier.outdated and not config.quiet:
            print(f"{source}: {earlier.outdated} changed lines run again", file=sys.stderr)
        errors = _run_unfinished(config, model_name, lines, earlier.finished_ids, output)

    if errors or not config.quiet:
        print(f"{target}: {_summary(len(lines), earlier, errors)}", file=sys.stderr)
    return errors.total()


def _summary(lines: int, earlier: Earlier, errors: Counter[str]) -> str:
    summary = f"{lines - errors.total()} results"
    if earlier.finished_ids:
        summary += f" ({len(earlier.finished_ids)} from an earlier run)"
    summary += f", {errors.total()} errors"
    if errors[CUT_SHORT]:
        summary += f" ({errors[CUT_SHORT]} with JSON that was cut short)"
    return summary


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Leave as on Ctrl-C, through the code that closes the files and ends the core."""
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(TERMINATED))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _run_unfinished(
    config: EngineConfig,
    model_name: str | None,
    lines: list[Line],
    finished_ids: set[str],
    output: BinaryIO,
) -> Counter[str]:
    """Start an engine, if any line is left to run. Returns how many failed with each code."""
    finished = [line for line in lines if line.id in finished_ids]
    unfinished = [line for line in lines if line.id not in finished_ids]
    if not unfinished:
        return Counter()
    service = Service(Frontend(config), model_name)
    service.responses.most_bytes = 0  # No line can know another's id, so nothing is stored.
    owners = _custom_id_owners(finished + unfinished)  # A finished line keeps its custom_id.
    with tqdm(total=len(lines), initial=len(finished), unit=" lines", disable=config.quiet) as bar:
        batch = Batch(service, owners, output, bar)
        try:
            asyncio.run(batch.run(unfinished))
        except asyncio.CancelledError:
            sys.exit(TERMINATED)
    return batch.errors


def _custom_id_owners(lines: list[Line]) -> dict[str, int]:
    """For each custom_id, the number of the first of ``lines`` that has it."""
    owners: dict[str, int] = {}
    for line in lines:
        if line.custom_id is not None:
            owners.setdefault(line.custom_id, line.number)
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
        self.errors = Counter[str]()  # by their codes

    async def run(self, lines: list[Line]) -> None:
        """Run the lines. SIGTERM cancels this, so it never falls in the middle of a record."""
        remaining = iter(lines)  # shared by all the tasks
        tasks = LINES_PER_ROW * self._service.frontend.limits.max_running
        running = asyncio.gather(*(self._run_in_turn(remaining) for _ in range(tasks)))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, running.cancel)
        await running

    async def _run_in_turn(self, lines: Iterator[Line]) -> None:
        for line in lines:
            record = await self._run_line(line)
            if record["error"] is not None:
                self.errors[record["error"]["code"]] += 1
            self._output.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))
            self._output.flush()
            self._progress.update()
            await asyncio.sleep(0)  # A bad line never waits, and a run of them would hide a signal.

    async def _run_line(self, line: Line) -> Json:
        """Return a line's record. The id must come first: resuming knows a cut record by it."""
        record: Json = {"id": line.id, "custom_id": None, "response": None, "error": None}
        try:
            request = parse_json(line.data)
            record["custom_id"] = request.get("custom_id")
            self._check(request, line)
            body, cut = await self._generate(request, line)
        except (ApiError, RequestError, GenerationError) as cause:
            return record | {"error": _describe_error(cause, line)}
        record["response"] = {"status_code": 200, "request_id": line.id, "body": body}
        if cut:
            record["error"] = _describe_error(cut, line)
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

    async def _generate(self, request: Json, line: Line) -> tuple[object, RequestError | None]:
        """Return the body that the request's route would answer with, and any cut in its JSON."""
        prepare = ROUTES[request["url"]]
        if IMAGE_WORD in line.data:  # The other lines go on meanwhile.
            call = await asyncio.to_thread(prepare, self._service, request["body"])
        else:
            call = prepare(self._service, request["body"])
        if call.stream:
            raise RequestError("stream cannot be used in a batch", "stream")
        mailbox = self._service.frontend.core.submit(call.choices)
        outputs = await mailbox.get_async(whole=True)
        body = b"".join(encode(call.writer.whole(outputs)))
        call_start = self._service.frontend.template.format.start
        cut = cut_short(request["body"], call.choices, outputs, body, call_start)
        return orjson.Fragment(body), cut


def _describe_error(cause: ApiError | RequestError | GenerationError, line: Line) -> Json:
    error = ApiError.of(cause).body()["error"]
    return {
        "code": error["code"] or error["type"],
        "message": f"Line {line.number}: {cause}",
        "param": error["param"],
        "line": line.number,
    }
