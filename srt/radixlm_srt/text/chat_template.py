"""Renders a conversation with the model's own Jinja template, as transformers does."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..checkpoint.hub import TOOL_TEMPLATE, read_json
from ..common.errors import RequestError, StartupError
from ..common.params import check_text
from .conversation import fit_conversation
from .formats import Expected, ReplyFormat, ReplyParser, Tools, find_format
from .formats.base import THOUGHT_KEYS, Tool, Turn
from .formats.deepseek import DEEPSEEK_V3
from .formats.hermes import HERMES
from .habits import QUESTION, read_habits
from .image_references import NO_IMAGES, KnownImages, Reference, replace_placeholders, with_parts
from .marks import unmarked
from .reasoning import ReasoningSplitter, starts_thinking
from .shield import Markers, Shield, control_spellings
from .tokenizer import Tokenizer

Message = Mapping[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
RESERVED_VARIABLES = ("messages", "add_generation_prompt")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


class ChatTemplate:
    """A compiled template. With an empty source, it refuses every conversation."""

    def __init__(
        self,
        source: str,
        tokens: Mapping[str, str],
        controls: Sequence[str] = (),
        form: ReplyFormat | None = None,
        tool_source: str = "",
    ) -> None:
        """``tokens`` are the variables bos_token, eos_token and the like.

        ``controls`` are the tokens that stay text where a conversation spells them.
        ``form`` is the format of replies, if it is not the one that the source shows.
        ``tool_source`` is a second template, for conversations that have tools.
        """
        self.source = source
        self.tool_source = tool_source
        self.controls = controls
        self._tokens = tokens
        self._template, syntax = _compile(source)

        form = form or find_format(tool_source or source)
        form = replace(form, thinks=form.thinks or form.thought.close in source + tool_source)
        self._markers = Markers(controls, syntax, form.thought)
        self._needs_parts = False
        self._needs_parts = self._reads_only_parts()
        self.habits = read_habits(self._render_sample, form)
        self._for_tools = ChatTemplate(tool_source, tokens, controls, form) if tool_source else None
        self.format: ReplyFormat = replace(form, style=(self._for_tools or self).habits.style)

    def render(
        self,
        messages: Sequence[Message],
        continue_final_message: bool = False,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] | None = None,
        images: KnownImages = NO_IMAGES,
    ) -> str:
        """Check a conversation and write it as marked text (marks.py), or raise RequestError."""
        if tools and self._for_tools:
            return self._for_tools.render(
                messages, continue_final_message, add_generation_prompt, variables, tools, images
            )
        if not self.source:
            raise RequestError(
                "This model has no chat template. "
                "Send a plain prompt, or give one with --chat-template.",
                "messages",
            )
        if not isinstance(messages, list | tuple) or not messages:
            raise RequestError("messages must be a list of at least one message", "messages")
        _check_variables(variables)

        turns = [self._normalise(message, f"messages[{i}]") for i, message in enumerate(messages)]
        shield = Shield(self._markers)
        try:
            turns = [shield.turn(turn) for turn in turns]
            tools = shield.data(tools)
            variables = {name: shield.variable(value) for name, value in (variables or {}).items()}
            turns, tools = fit_conversation(turns, tools, self.format, self.habits)
        except RecursionError:
            raise RequestError("The messages are nested too deeply", "messages") from None
        context = self._context(tools) | variables
        if continue_final_message:
            text = self._render_unfinished(turns, context, images)
        else:
            text = self._run(turns, context, add_generation_prompt, images)
        return check_text(text, "messages")

    def reply_parser(
        self,
        prompt: str,
        tools: Tools | None = None,
        *,
        begun_reply: str = "",
        constrained: bool = False,
        separate_thought: bool = True,
    ) -> ReplyParser:
        """A parser for one reply to ``prompt``, which `render` wrote. Every chat reply needs one.

        ``begun_reply`` is the content of a final message that the reply continues.
        ``constrained`` says that the answer is held to a constraint, so no call can follow text.
        Without ``separate_thought`` a thought stays in the text, unless there are tools.
        """
        expected = Expected(tools, constrained)
        if not separate_thought and not tools:
            return ReplyParser(None, None, expected)

        tags = self.format.thought
        prompt = unmarked(prompt)
        thinking = self.format.thinks and starts_thinking(prompt, begun_reply, tags)
        if begun_reply and not thinking:
            return ReplyParser(self.format, None, expected._replace(continued=True))
        thoughts = None
        if self.format.thinks:
            closed = prompt.endswith(tags.close)
            thoughts = ReasoningSplitter(thinking, bool(begun_reply), tags, closed)
        return ReplyParser(self.format, thoughts, expected)

    def mark_content(self, text: str, role: str) -> str:
        """Marked text for words of ``role`` that are added to a prompt without the template."""
        return Shield(self._markers).content(text, role)

    def nearest_effort(self, effort: str) -> str:
        """The least level that the template takes and that is no lower, or else its highest.

        Clients send a level unasked, and a template may refuse all but two or three.
        """
        if effort not in EFFORTS or not self._efforts:
            return effort
        no_lower = EFFORTS[EFFORTS.index(effort) :]
        return next((level for level in no_lower if level in self._efforts), self._efforts[-1])

    @cached_property
    def _efforts(self) -> list[str]:
        question = {"role": "user", "content": "?"}
        taken = []
        for level in EFFORTS:
            with suppress(RequestError):
                self.render([question], variables={"reasoning_effort": level})
                taken.append(level)
        return taken

    def _context(self, tools: Sequence[Tool] | None) -> dict[str, Any]:
        return {"tools": tools or None, "documents": None, **self._tokens}

    def _render_sample(self, turns: list[Turn], tools: Sequence[Tool] | None, opened: bool) -> str:
        try:
            return self._run(turns, self._context(tools), add_generation_prompt=opened)
        except RequestError:
            return ""

    def _reads_only_parts(self) -> bool:
        """Whether it passes over content that is a string, as SmolVLM's first template does."""
        as_text: Turn = {"role": "user", "content": QUESTION}
        as_parts: Turn = {"role": "user", "content": [{"type": "text", "text": QUESTION}]}
        with suppress(RequestError):
            if QUESTION not in self._render_sample([as_text], None, opened=True):
                return QUESTION in self._write([as_parts], self._context(None), True)
        return False

    def _render_unfinished(
        self, turns: list[Turn], context: Mapping[str, Any], images: KnownImages
    ) -> str:
        """Render only as far as the end of the final message's content, which a mark shows."""
        mark = uuid.uuid4().hex
        turns[-1]["content"] += mark
        whole = self._run(turns, context, add_generation_prompt=False, images=images)
        text, found, _ = whole.partition(mark)
        if not found:
            raise RequestError(
                "The chat template leaves out the final message", "continue_final_message"
            )
        return text

    def _run(
        self,
        turns: list[Turn],
        context: Mapping[str, Any],
        add_generation_prompt: bool,
        images: KnownImages = NO_IMAGES,
    ) -> str:
        references: list[str] = []
        if images.references or self._needs_parts:
            turns, references = with_parts(turns, images.references, always=self._needs_parts)
        text = self._write(turns, context, add_generation_prompt)
        if references:
            return replace_placeholders(text, images.placeholder, references, "messages")
        return text

    def _write(
        self, turns: list[Turn], context: Mapping[str, Any], add_generation_prompt: bool
    ) -> str:
        try:
            return self._template.render(
                context, messages=turns, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # A template is a program: on odd input it may raise anything.
            message = f"The model's chat template refused the messages: {unmarked(str(error))}"
            raise RequestError(message, "messages") from error

    def _normalise(self, message: object, where: str) -> Turn:
        """Check a message, and copy it without its nulls and with its content as one string.

        A template would print any other content as Python does.
        """
        if not isinstance(message, Mapping):
            raise RequestError(f"{where} must be an object with a role and content", where)
        turn = {name: value for name, value in message.items() if value is not None}

        if turn.get("role") not in ROLES:
            raise RequestError(f"{where}.role must be one of {', '.join(ROLES)}", f"{where}.role")
        if turn["role"] == "developer" and "developer" not in self.source:
            turn["role"] = "system"

        if "content" not in turn and turn["role"] != "assistant":
            raise RequestError(f"{where} has no content", f"{where}.content")
        turn["content"] = content_text(turn.get("content", ""), f"{where}.content")

        if calls := turn.pop("tool_calls", None):
            turn["tool_calls"] = _normalise_calls(calls, f"{where}.tool_calls")
        if turn["role"] == "assistant":
            _spread_thought(turn, where)
        return turn


def content_text(content: object, where: str) -> str:
    """A message's content as one string, from either a string or a list of parts."""
    if not isinstance(content, list):
        return check_text(content, where)
    pieces: list[str] = []
    follows_text = False
    for part in content:
        if isinstance(part, Reference):
            pieces.append(part)
        elif isinstance(part, Mapping) and part.get("type") in ("text", "refusal"):
            # A part's text is in the field that its type names.
            pieces += ["\n" if follows_text else "", check_text(part.get(part["type"]), where)]
        else:
            raise RequestError(f"{where} may hold only parts of type text or image_url", where)
        follows_text = not isinstance(part, Reference)
    return "".join(pieces)


def _spread_thought(turn: Turn, where: str) -> None:
    """Put an assistant's thought under every key that a template may read it from."""
    given = {key: turn.pop(key) for key in THOUGHT_KEYS if key in turn}
    for key, thought in given.items():
        if thought:
            turn.update(dict.fromkeys(THOUGHT_KEYS, check_text(thought, f"{where}.{key}")))
            return


def _check_variables(variables: object) -> None:
    field = "chat_template_kwargs"
    if variables is None:
        return
    if not isinstance(variables, Mapping):
        raise RequestError(f"{field} must be a mapping", field)
    for name in RESERVED_VARIABLES:
        if name in variables:
            raise RequestError(f"{field} cannot set {name}", field)


def _normalise_calls(calls: Any, where: str) -> list[dict[str, Any]]:
    """Copy calls with their arguments parsed: OpenAI sends JSON text, templates want objects."""
    try:
        return [
            {**call, "type": "function", "function": _with_parsed_arguments(call["function"])}
            for call in calls
        ]
    except (TypeError, KeyError, ValueError) as error:
        raise RequestError(f"{where} must list function calls ({error})", where) from error


def _with_parsed_arguments(function: Any) -> dict[str, Any]:
    copy = {"name": function["name"], **function}  # Some templates print it in this order.
    copy["arguments"] = copy.get("arguments") or {}
    with suppress(TypeError, ValueError, RecursionError):  # A call that was cut short stays text.
        copy["arguments"] = json.loads(copy["arguments"])
    return copy


def load_template(
    folder: Path,
    tokenizer: Tokenizer,
    override: str | None,
    trust_messages: bool = False,
    reply_format: str | None = None,
) -> ChatTemplate:
    """The model's template, or else ``override``, which is Jinja text or the path of a file.

    The tokenizer is made ready for what the template renders, and for the replies.
    """
    sources = _find_sources(folder, tokenizer, override)
    source = sources.get("default", "")
    tool_source = sources.get("tool_use", "")

    form = find_format(tool_source or source, reply_format)
    token_id = tokenizer.backend.token_to_id
    if form is DEEPSEEK_V3 and not reply_format and token_id(form.start) is None:
        form = HERMES  # R1's distilled models have its template, but not its tokens.
    if token_id(form.thought.close) is not None:
        form = replace(form, thinks=True)
    tokenizer.keep_in_text(form.parsed_tags)

    controls = []
    if not trust_messages:
        controls = control_spellings(tokenizer, source + tool_source, form.parsed_tags)
    tokenizer.expect_marks(controls)
    return ChatTemplate(source, tokenizer.named, controls, form, tool_source)


def _find_sources(folder: Path, tokenizer: Tokenizer, override: str | None) -> dict[str, str]:
    """A model's templates, by name."""
    if override is not None:
        is_jinja = "{{" in override or "{%" in override
        return {"default": override if is_jinja else _read_source(Path(override).expanduser())}

    paths = {"default": folder / "chat_template.jinja", "tool_use": folder / TOOL_TEMPLATE}
    if paths["default"].is_file():
        return {name: _read_source(path) for name, path in paths.items() if path.is_file()}

    of_processor = read_json(folder / "chat_template.json").get("chat_template")
    source = of_processor or tokenizer.settings.get("chat_template") or ""
    if isinstance(source, list):
        return {entry["name"]: entry["template"] for entry in source}
    return {"default": str(source)}


def _read_source(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"The chat template must be Jinja text or a UTF-8 file of it ({error})"
        ) from error


def _compile(source: str) -> tuple[jinja2.Template, jinja2.nodes.Template]:
    """Compile in a sandbox, with the settings and functions that transformers gives templates."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = _strftime_now
    # {% generation %} only marks the text to train on. An empty {% with %} renders the same.
    source = GENERATION_TAG.sub(r"\1with\2", source)
    try:
        return environment.from_string(source), environment.parse(source)
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(
            f"The chat template has an error on line {error.lineno}: {error}. "
            "Give another as `chat_template`."
        ) from error


def _tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Write JSON as models saw it in training. Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(form: str) -> str:
    return datetime.now().strftime(form)
