"""Harmony, of gpt-oss: a reply is several messages, each with a channel and maybe a recipient."""

import re
from collections.abc import Sequence

from ..reasoning import ThoughtTags
from .base import Expected, Grammar, ReplyFormat, Style, ThoughtState, Tool, Tools, Turn
from .events import Thought
from .reader import EndOfReply, Reader, Reading

NEXT = "<|start|>assistant"
MESSAGE = "<|message|>"
END = "<|end|>"
ANALYSIS = "<|channel|>analysis"
COMMENTARY = "<|channel|>commentary"
FINAL = "<|channel|>final"
TO = " to=functions."
CONTENT_TYPES = (" <|constrain|>json", "<|constrain|>json", " json", "")
RECIPIENT = re.compile(rf"{re.escape(TO)}([^\s<]+)")


class Harmony(ReplyFormat):
    def answer_grammar(
        self, grammar: Grammar, tools: Tools | None, body: str | None, thought: ThoughtState
    ) -> str:
        is_open = thought == "none"  # The prompt has begun a message of text.
        must_call = tools is not None and tools.required
        final = f"{grammar.exactly('' if is_open else FINAL + MESSAGE)} {body or 'TEXT'}"
        options = [] if must_call else [final]
        if tools:
            call = self._call(grammar, tools)
            options.append(f"{grammar.exactly(END + NEXT if is_open else '')} {call}")
        if tools and not must_call and not body:  # The model may first tell the user its plan.
            header = grammar.exactly("" if is_open else COMMENTARY + MESSAGE)
            options.append(f"{header} {grammar.until(END)} {grammar.exactly(NEXT)} {call}")
        gap = NEXT if thought in ("begun", "closed") else ""
        return f"{grammar.exactly(gap)} {grammar.rule(*options)}"

    def _call(self, grammar: Grammar, tools: Tools) -> str:
        """The template names the tool before the channel, and the models mostly after it.

        A model that is free to answer must have its own way, or it would call nothing.
        """

        def named(after_name: str) -> str:
            names = tools.schemas
            calls = [f"{grammar.literal(n)} {after_name} {grammar.arguments(n)}" for n in names]
            return grammar.rule(*calls)

        call = f"{grammar.exactly(TO)} {named(grammar.rule(grammar.exactly(self.after_name)))}"
        if tools.required:
            return call
        endings = grammar.rule(*(grammar.exactly(kind + MESSAGE) for kind in CONTENT_TYPES))
        return grammar.rule(call, f"{grammar.exactly(COMMENTARY + TO)} {named(endings)}")

    def read_answer(self, reply: Reader, expected: Expected) -> Reading[None]:
        if expected.continued:
            yield from reply.until(END, reply.say)
        while True:
            try:
                header = yield from reply.past(MESSAGE)
            except EndOfReply:  # Half a header is no content.
                return
            reply.forget()

            recipient = RECIPIENT.search(header)
            if recipient and expected.tools:
                yield from self._read_call(reply, recipient[1], expected.tools)
                return
            if FINAL in header and (expected.tools or expected.constrained):
                # A grammar lets no message follow this one, so tags in it are only spelled.
                yield from reply.content_to_end()
            elif ANALYSIS in header:
                yield from reply.until(END, lambda text: reply.events.append(Thought(text)))
            else:
                yield from reply.until(END, reply.say)

    def adapt(
        self, turns: list[Turn], tools: Sequence[Tool] | None
    ) -> tuple[list[Turn], Sequence[Tool] | None]:
        """The template takes a thought or text beside a call, and needs every tool described."""
        for turn in turns:
            if "tool_calls" in turn and "thinking" in turn and turn["content"]:
                turn["thinking"] += f"\n\n{turn['content']}"
                turn["content"] = ""
        described = [
            {**tool, "function": {**tool["function"], "description": _description(tool)}}
            for tool in tools or ()
        ]
        return turns, described or None


def _description(tool: Tool) -> object:
    return tool["function"].get("description") or ""


HARMONY = Harmony(
    name="harmony",
    marks=("<|channel|>", MESSAGE, "<|call|>"),
    tags=("<|start|>", "<|channel|>", "<|constrain|>", MESSAGE, END),
    stops=("<|call|>", "<|return|>"),
    start=TO,
    after_name=f"{COMMENTARY} json{MESSAGE}",
    thought=ThoughtTags(ANALYSIS + MESSAGE, END, blanks=""),
    thinks=True,
    style=Style(thought_end=""),
)
