"""Renders a conversation with the model's own Jinja template, as transformers does."""

import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from ..common.checks import check_text
from ..common.errors import RequestError
from .conversation import fit_conversation
from .formats import Expected, ReplyFormat, ReplyParser, Tools, find_format
from .formats.base import Tool, Turn
from .habits import QUESTION, read_habits
from .image_references import NO_IMAGES, KnownImages, replace_placeholders, with_parts
from .jinja import compile_template
from .marks import unmarked
from .reasoning import ReasoningSplitter, starts_thinking
from .shield import Markers, Shield
from .turns import read_turn

Message = Mapping[str, Any]

RESERVED_VARIABLES = ("messages", "add_generation_prompt")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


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
        self._template, syntax = compile_template(source)

        form = form or find_format(tool_source or source)
        form = replace(form, thinks=form.thinks or form.thought.close in source + tool_source)
        self._markers = Markers(controls, syntax, form.thought)
        self._needs_parts = False  # while it renders the sample that finds out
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

        has_developer = "developer" in self.source
        turns = [
            read_turn(message, f"messages[{i}]", has_developer)
            for i, message in enumerate(messages)
        ]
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


def _check_variables(variables: object) -> None:
    field = "chat_template_kwargs"
    if variables is None:
        return
    if not isinstance(variables, Mapping):
        raise RequestError(f"{field} must be a mapping", field)
    for name in RESERVED_VARIABLES:
        if name in variables:
            raise RequestError(f"{field} cannot set {name}", field)
