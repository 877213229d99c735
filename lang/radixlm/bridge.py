"""The one file of the language that touches the runtime.

Each function imports the runtime for itself, so that `import radixlm` does not.
"""

import asyncio
import copy
import hashlib
import os
import re
from collections.abc import AsyncGenerator, Callable, Container, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import aiohttp

from .errors import BackendError
from .ir import Json, Message
from .text.template import Template

if TYPE_CHECKING:
    from radixlm_srt.api.service import Prepared
    from radixlm_srt.grammar.python_types import TypeConstraint

OnEvent = Callable[[Json], None]  # takes a whole reply, or each event of a streamed one
CACHED_PATTERNS = 64


def load_runtime() -> None:
    """Import all that the functions below do, before a program's threads can.

    Python raises a deadlock error where two threads begin with different modules of one package.
    """
    import radixlm_srt
    import radixlm_srt.api.program
    import radixlm_srt.common.event_stream  # noqa: F401


def read_events(content: aiohttp.StreamReader) -> AsyncGenerator[Any, None]:
    """The parsed data of each server-sent event in a response."""
    from radixlm_srt.common import event_stream

    return event_stream.read_events(content)


def from_type(kind: Any) -> "TypeConstraint":
    """A Python type, said as one of a gen's other constraints."""
    from radixlm_srt.grammar import python_types

    return python_types.from_type(kind)


class SplitReply(NamedTuple):
    thought: str
    closing: str  # the thought's closing tag, if the prompt opened it
    answer: str


def split_thought(prompt: str, begun_reply: str, text: str, reply_format: str | None) -> SplitReply:
    """Split a call's text into thought and answer. Without a format, the tag is <think>.

    ``begun_reply`` is the end of the prompt that belongs to the same message as ``text``.
    """
    from radixlm_srt.text.formats import Expected, ReplyParser, Text, find_format
    from radixlm_srt.text.reasoning import ReasoningSplitter, starts_thinking

    form = find_format("", reply_format)
    opened_by_prompt = starts_thinking(prompt, begun_reply, form.thought)
    splitter = ReasoningSplitter(opened_by_prompt, bool(begun_reply), form.thought)
    thought, answer = splitter.push(text, final=True)

    # What remains may have a header, as in Harmony, unless the answer had begun already.
    expected = Expected(continued=bool(begun_reply) and answer == text)
    events = ReplyParser(form, None, expected).push(answer, final=True)
    answer = "".join(event.text for event in events if isinstance(event, Text))

    closing = ""
    if opened_by_prompt:
        _, tag, after_tag = text.partition(form.thought.close)
        closing = tag + after_tag.removesuffix(answer)
    return SplitReply(thought, closing, answer)


class ReplyReader:
    """Sorts the text of a gen with tools into its thought, its answer and its calls."""

    def __init__(
        self,
        template: Template,
        marked_prompt: str,
        tools: Sequence[Json],
        must_call: bool,
        is_constrained: bool,
    ) -> None:
        from radixlm_srt.api.program.gen import callable_tools

        self._parser = template.compiled.reply_parser(
            marked_prompt, callable_tools(tools, must_call), constrained=is_constrained
        )
        self.answer = ""
        self.thought = ""
        self.tool_calls: list[Json] = []  # in OpenAI's format

    def push(self, text: str, final: bool) -> str:
        """Read more text. Returns what the answer gained."""
        from radixlm_srt.text.formats import CallArguments, CallStart, Text, Thought

        known = len(self.answer)
        for event in self._parser.push(text, final):
            match event:
                case Text(piece):
                    self.answer += piece
                case Thought(piece):
                    self.thought += piece
                case CallStart(_, name, call_id):
                    function = {"name": name, "arguments": ""}
                    self.tool_calls.append(
                        {"id": call_id, "type": "function", "function": function}
                    )
                case CallArguments(index, piece):
                    self.tool_calls[index]["function"]["arguments"] += piece
        return self.answer[known:]


class Scanner:
    """Passes on text up to the first match of some patterns, and reads each character once."""

    def __init__(self, automata: Sequence[Any]) -> None:
        from radixlm_srt.text.stop_regex.scanner import PatternScanner, Steps
        from radixlm_srt.text.stop_regex.steps import TooSlow

        self._scanner = PatternScanner(automata, Steps(), stops=(), include_stop=False)
        self._refusal = TooSlow

    @property
    def matched(self) -> str | None:
        return self._scanner.matched

    def push(self, text: str, final: bool = False) -> str:
        """Returns the text that became certain."""
        try:
            return self._scanner.flush(text) if final else self._scanner.push(text)
        except self._refusal as error:
            raise BackendError(str(error)) from error


def pattern_scanner(patterns: Sequence[re.Pattern[str]]) -> Scanner | None:
    """None if a pattern needs backtracking."""
    from radixlm_srt.text.stop_regex.automaton import NotLinear

    try:
        return Scanner([_automaton(pattern) for pattern in patterns])
    except NotLinear:
        return None


@lru_cache(CACHED_PATTERNS)
def _automaton(pattern: re.Pattern[str]) -> Any:
    from radixlm_srt.text.stop_regex.automaton import Automaton

    return Automaton(pattern.pattern, pattern.flags)


def as_marked(text: str) -> str:
    """Raw text, in the marked form that the runtime takes from a program."""
    from radixlm_srt.text import marks

    return marks.as_marked(text)


def marked_after(marked: str, count: int) -> str:
    """What follows the first ``count`` characters of a marked text."""
    from radixlm_srt.text import marks

    return marks.marked_after(marked, count)


def image_file(source: object) -> bytes:
    """The file of a `data:` URL or a PIL image. What is neither, nor bytes, is a ValueError."""
    from radixlm_srt.frontend.image_sources import file_of

    return file_of(source, hosts=frozenset())


def image_reference(file: bytes) -> str:
    """What stands for an image in a program's text."""
    from radixlm_srt.text.image_references import Reference

    return Reference.to(hashlib.sha256(file).hexdigest())


def cut_at_images(text: str, references: Container[str]) -> list[str]:
    from radixlm_srt.text import image_references

    return list(image_references.cut_at_images(text, references))


def says_lacking(error: str, reference: str) -> bool:
    """Whether the runtime's error asks for this image's file."""
    from radixlm_srt.text.image_references import EDGE, LACKING

    return LACKING in error and reference.strip(EDGE) in error


class ModelTemplate:
    """A model's chat template, compiled once for the runs that give it different variables.

    It is also the `Marks` of what it renders.
    """

    def __init__(
        self,
        source: str,
        tool_source: str,
        tokens: Mapping[str, str],
        controls: Sequence[str],
        reply_format: str,
        thinks: bool,
        placeholder: str = "",
    ) -> None:
        from radixlm_srt import RequestError
        from radixlm_srt.text import marks
        from radixlm_srt.text.chat_template import ChatTemplate
        from radixlm_srt.text.formats import FORMATS
        from radixlm_srt.text.image_references import KnownImages

        form = replace(FORMATS[reply_format], thinks=thinks)
        self._compiled = ChatTemplate(source, tokens, controls, form, tool_source)
        self._marks = marks
        self._known_images = partial(KnownImages, placeholder)
        self._refusal = RequestError
        self._variables: Json | None = None  # the latest that were asked for
        self._template = self._bind(self._variables)

    def with_variables(self, variables: Json | None) -> Template:
        """The same variables get the same object, so that a continued run keeps its rendering."""
        if variables != self._variables:
            self._variables = copy.deepcopy(variables)
            self._template = self._bind(self._variables)
        return self._template

    def content(self, text: str, role: str) -> str:
        try:
            return self._compiled.mark_content(text, role)
        except self._refusal as error:
            raise BackendError(str(error)) from error

    def raw(self, text: str) -> str:
        return self._marks.as_marked(text)

    def remove(self, marked: str) -> str:
        return self._marks.unmarked(marked)

    def _bind(self, variables: Json | None) -> Template:
        def render(
            messages: Sequence[Message],
            *,
            tools: Sequence[Json] = (),
            continue_final_message: bool = False,
            add_generation_prompt: bool = False,
            images: Container[str] = (),
        ) -> str:
            known = self._known_images(images)
            if images and not known.placeholder:
                raise BackendError("This model takes no images, or its engine has --no-images")
            try:
                return self._compiled.render(
                    messages, continue_final_message, add_generation_prompt, variables, tools, known
                )
            except self._refusal as error:
                raise BackendError(str(error)) from error

        return Template(render, marks=self, compiled=self._compiled)


class LocalServer:
    """Answers the language's calls in this process, with the server's handlers and no HTTP."""

    def __init__(self, model: Any, options: Json) -> None:
        from radixlm_srt import Engine, EngineError, GenerationError, RequestError
        from radixlm_srt.api import program
        from radixlm_srt.api.service import Service

        self._owns_engine = isinstance(model, str | os.PathLike)
        if self._owns_engine:
            self._engine = Engine(model, **options)
        elif isinstance(model, Engine) and not options:
            self._engine = model
        else:
            raise TypeError(
                "Engine takes a model's name or folder and options, "
                "or else a radixlm_srt.Engine alone"
            )
        self._service = Service(self._engine._frontend, model_name=None)
        self._handlers = program
        self._errors = (EngineError, GenerationError, RequestError)

    async def post(self, name: str, fields: Json, on_event: OnEvent) -> None:
        """Do what the server's route ``name`` does."""
        try:
            if name == "flush_cache":
                await asyncio.to_thread(self._engine.flush_cache)
            elif name in self._handlers.ANSWERS:
                answer = self._handlers.ANSWERS[name]
                on_event(answer(self._service, fields))
            elif name == "chain":
                await self._run_chain(fields, on_event)
            else:
                await self._generate(name, fields, on_event)
        except self._errors as error:
            raise BackendError(str(error)) from error

    async def _prepare(self, name: str, fields: Json) -> "Prepared":
        prepare = self._handlers.CALLS[name]
        if self._handlers.is_quick(fields):
            return prepare(self._service, fields)
        return await asyncio.to_thread(prepare, self._service, fields)

    async def _run_chain(self, fields: Json, on_event: OnEvent) -> None:
        body = self._handlers.read_chain(self._service, fields)
        async with aclosing(self._handlers.run_chain(self._service, body, self._prepare)) as events:
            async for event in events:
                on_event(event)

    async def _generate(self, name: str, fields: Json, on_event: OnEvent) -> None:
        """Run a call that needs the model. Cancelling this aborts its jobs."""
        prepared = await self._prepare(name, fields)
        mailbox = self._service.frontend.core.submit(prepared.choices)
        try:
            while outputs := await mailbox.get_async(whole=not prepared.stream):
                on_event(cast(Json, prepared.writer.whole(outputs)))
        finally:
            mailbox.abort()

    def close(self) -> None:
        if self._owns_engine:
            self._engine.close()
