"""A chat template with a made-up tokenizer, its grammars and its parser, without a model."""

import json
import tempfile
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from radixlm_srt import SamplingParams
from radixlm_srt.grammar.compiled import SANDBOX_LIMITS, Source, compile_grammar
from radixlm_srt.grammar.constraints import thought_state
from radixlm_srt.grammar.reply import Reply, reply_grammar
from radixlm_srt.grammar.state import GrammarState
from radixlm_srt.grammar.subgrammars import schema_subgrammar
from radixlm_srt.grammar.vocabulary import Vocabulary
from radixlm_srt.text.formats import CallArguments, CallStart, Text, Thought, find_format
from radixlm_srt.text.pipeline import TextPipeline
from radixlm_srt.text.template_files import load_template
from radixlm_srt.text.tokenizer import Tokenizer
from tiny import EOS, byte_level_tokenizer, write_tokenizer

PLAIN = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
QUESTION = {"role": "user", "content": "What now?"}


def real_template(name):
    """A model's own template, from the trl package."""
    try:
        return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()
    except (PackageNotFoundError, FileNotFoundError):
        pytest.skip(f"needs trl, with its template {name}")


def tool_entries(schemas):
    functions = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
    return [{"type": "function", "function": function} for function in functions]


class Parsed(NamedTuple):
    thought: str
    text: str
    calls: list[tuple[str, str]]  # the name and the arguments of each
    has_whole_calls: bool

    def message(self, rewrite=lambda arguments: arguments):
        """As a client would send it back."""
        functions = [{"name": name, "arguments": rewrite(text)} for name, text in self.calls]
        calls = [{"id": f"call_{i}", "function": one} for i, one in enumerate(functions)]
        said = {"content": self.text or None, "reasoning": self.thought or None}
        return {"role": "assistant", **said, "tool_calls": calls}


def parse(parser, pieces):
    """Push the pieces, of which the last is final."""
    events = []
    for number, piece in enumerate(pieces, 1):
        events += parser.push(piece, final=number == len(pieces))
    assert all(isinstance(event, CallStart) or event.text for event in events)

    def joined(kind):
        return "".join(event.text for event in events if isinstance(event, kind))

    calls = []
    for event in events:
        if isinstance(event, CallStart):
            assert event.call == len(calls)
            calls.append((event.name, ""))
        elif isinstance(event, CallArguments):
            assert event.call == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + event.text)
    return Parsed(joined(Thought), joined(Text), calls, parser.has_whole_calls)


class Family:
    def __init__(self, source, reply_format=None, tags_are_tokens=True, more_tokens=()):
        form = find_format(source, reply_format)
        backend = byte_level_tokenizer()
        if tags_are_tokens:
            tags = [tag for tag in form.parsed_tags if tag.count("<") < 2 and "thought" not in tag]
            if not (form.thinks or form.thought.close in source):
                tags = list(form.tags)
            backend.add_special_tokens([*tags, *form.stops])
        backend.add_tokens(list(more_tokens))
        with tempfile.TemporaryDirectory() as name:
            folder = write_tokenizer(Path(name), backend, source)
            self.tokenizer = Tokenizer(folder)
            self.template = load_template(folder, self.tokenizer, None, False, reply_format)
        self.form = self.template.format
        self.size = backend.get_vocab_size()
        self.vocabulary = Vocabulary(self.tokenizer, self.size, [EOS])

    def prompt(self, messages=(QUESTION,), tools=None, **variables):
        entries = tool_entries(tools.schemas) if tools else None
        return self.template.render(list(messages), variables=variables, tools=entries)

    def encode(self, text):
        return self.tokenizer.encode([text], add_special_tokens=False, marked=True)[0]

    def decode(self, ids):
        """The text that a parser is given."""
        pipeline = TextPipeline(self.tokenizer, [EOS], SamplingParams(), False)
        return "".join(pipeline.push(token, may_stop=False) for token in ids) + pipeline.flush()

    def compile(self, prompt, tools=None, schema=None, budget=None, closable=False):
        thought = thought_state(self.tokenizer.decode(self.encode(prompt)), self.template)
        body = schema and schema_subgrammar(schema, None, "json_schema")
        reply = Reply(body, tools, thought, thinking_budget=budget)
        source = Source(reply_grammar(reply, self.form, self.tokenizer), closable)
        return compile_grammar(source, self.vocabulary, SANDBOX_LIMITS)

    def accepts(self, compiled, text):
        """Whether the grammar lets the model write the text, token by token, and then stop."""
        state = GrammarState(compiled, self.vocabulary, jump_forward=False, patient=True)
        for token in self.encode(text):
            if state.matcher.validate_tokens([token]) != 1 or not state.follow(token, 10**6):
                return False
        return state.matcher.is_accepting()

    def walk(self, compiled, rng, room=900, phrases=()):
        """A random reply's tokens, and how it ended. It often tries the phrases, tags and ends."""
        arguments = vars(self.form.arguments).values()
        marks = [*self.form.parsed_tags, self.form.start, *filter(None, arguments), *phrases]
        wishes = [self.encode(mark) for mark in [*marks, *'"}],:/', "</s>"]]
        state = GrammarState(compiled, self.vocabulary, jump_forward=True, patient=True)
        ids = list(state.follow(None, room))
        wish = []
        while not state.ended and len(ids) < room:
            mask = np.unpackbits(np.frombuffer(state.next_mask(), np.uint8), bitorder="little")
            if not (wish and mask[wish[0]]):
                possible = [one for one in wishes if mask[one[0]]]
                wish = list(rng.choice(possible)) if possible and rng.random() < 0.6 else []
            token = wish.pop(0) if wish else int(rng.choice(np.flatnonzero(mask[: self.size])))
            ids += state.follow(token, room - len(ids))
        assert state.ended != "error", state.matcher.get_error() or state.problem
        return ids, state.ended

    def parse(self, prompt, pieces, tools=None, **options):
        return parse(self.template.reply_parser(prompt, tools, **options), pieces)


def as_objects(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]
