"""Renders a conversation with the model's own Jinja template, as transformers does."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..common.errors import RequestError, StartupError
from ..common.params import check_text
from .tokenizer import Tokenizer
from .tool_prompts import as_plain_text

Message = Mapping[str, Any]
ROLES = ("system", "developer", "user", "assistant", "tool")


class ChatTemplate:
    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        self.source, self._tokens = source, tokens
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _tojson
        environment.globals |= {"raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
        # These tags only mark the text to train on.
        source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", self.source)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template has an error on line {error.lineno}: {error}. Give another as `chat_template`."
            ) from error

    def render(
        self,
        messages: Sequence[Message],
        continue_final_message: bool = False,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> str:
        if not self.source:
            raise RequestError(
                "This model has no chat template. Send a plain prompt, or give one with --chat-template.", "messages"
            )
        if not isinstance(messages, list | tuple) or not messages:
            raise RequestError("messages must be a list of at least one message", "messages")
        if not isinstance(variables, Mapping | None):
            raise RequestError("chat_template_kwargs must be a mapping", "chat_template_kwargs")
        if taken := {"messages", "add_generation_prompt"} & set(variables or ()):
            raise RequestError(f"chat_template_kwargs cannot set {taken.pop()}", "chat_template_kwargs")
        turns = [self._normalise(message, f"messages[{i}]") for i, message in enumerate(messages)]
        if not re.search(r"\btools\b", self.source) and (tools or "tool_calls" not in self.source):
            turns = as_plain_text(turns, tools)
        mark = uuid.uuid4().hex
        if continue_final_message:
            turns[-1]["content"] += mark
        context = {"tools": tools or None, "documents": None, **self._tokens, **(variables or {}), "messages": turns}
        try:
            text = self._template.render(
                context, add_generation_prompt=add_generation_prompt and not continue_final_message
            )
        except Exception as error:  # A template is a program: on odd input it may raise anything.
            raise RequestError(f"The model's chat template refused the messages: {error}", "messages") from error
        if continue_final_message:
            text, found, _ = text.partition(mark)
            if not found:
                raise RequestError("The chat template leaves out the final message", "continue_final_message")
        return check_text(text, "messages")

    def reply_opening(self) -> str:
        """What the template writes to begin a reply."""
        with suppress(RequestError):
            question = [{"role": "user", "content": "?"}]
            return self.render(question)[len(self.render(question, add_generation_prompt=False)) :]
        return ""

    def _normalise(self, message: object, where: str) -> dict[str, Any]:
        """Null is absent, and content is one string: a template would print anything else as Python does."""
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
            turn["tool_calls"] = _tool_calls(calls, f"{where}.tool_calls")
        return turn


def content_text(content: object, where: str) -> str:
    if not isinstance(content, list):
        return check_text(content, where)
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") not in ("text", "refusal"):
            raise RequestError(f"{where} may hold only parts of type text", where)
    return "\n".join(check_text(part.get(part["type"]), where) for part in content)


def _tool_calls(calls: Any, where: str) -> list[dict[str, Any]]:
    """OpenAI sends arguments as JSON text, and templates expect the object."""
    try:
        results = [{**call, "function": dict(call["function"])} for call in calls]
        for function in (call["function"] for call in results):
            function["arguments"] = function.get("arguments") or {}
            with suppress(TypeError, ValueError, RecursionError):  # A call that was cut short stays text.
                function["arguments"] = json.loads(function["arguments"])
    except (TypeError, KeyError, ValueError) as error:
        raise RequestError(f"{where} must list function calls ({error})", where) from error
    return results


def load_template(folder: Path, tokenizer: Tokenizer, override: str | None) -> ChatTemplate:
    return ChatTemplate(_find_source(folder, tokenizer, override), tokenizer.named)


def _find_source(folder: Path, tokenizer: Tokenizer, override: str | None) -> str:
    if override is not None and ("{{" in override or "{%" in override):
        return override
    path = folder / "chat_template.jinja" if override is None else Path(override).expanduser()
    if override is not None or path.is_file():
        try:
            return path.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise StartupError(f"The chat template must be Jinja text or a UTF-8 file of it ({error})") from error
    source = tokenizer.settings.get("chat_template") or ""
    if isinstance(source, list):
        source = next((entry["template"] for entry in source if entry["name"] == "default"), "")
    return str(source)


def _tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
