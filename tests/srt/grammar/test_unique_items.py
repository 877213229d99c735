"""A request whose schema has uniqueItems gets no repeat, however its steps are scheduled."""

import json

import jsonschema
import pytest

from driver import job
from harness import load
from radixlm_srt import GenerationError, SamplingParams
from radixlm_srt.grammar.state import GrammarState
from radixlm_srt.grammar.subgrammars import make_subgrammar
from tiny import EOS


def unique(items, count):
    limits = {"minItems": count, "maxItems": count}
    return {"type": "array", "items": items, "uniqueItems": True, **limits}


DIGITS = unique({"type": "integer", "minimum": 0, "maximum": 5}, 6)
LETTERS = unique({"type": "string", "pattern": "^[ab]{0,2}$"}, 5)
PAIRS = unique({"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}, 4)
SCHEMAS = [DIGITS, LETTERS, PAIRS, unique({"enum": ["red", "rose", "green"]}, 3)]


def jobs():
    made = []
    for seed, schema in enumerate(SCHEMAS * 3):
        grammar = json.dumps({"grammars": [make_subgrammar("json_schema", schema, None)]})
        options = {"grammar": grammar, "stop_ids": frozenset([EOS]), "logprobs": 0}
        made.append(job(seed, [5, 6 + seed], 100, temperature=seed // 4, seed=seed, **options))
    return made


@pytest.fixture(scope="module")
def wanted(tiny_model):
    return load(tiny_model, kv_tokens=4096).run(*jobs())


def test_every_reply_is_valid(tiny_engine, wanted):
    for result, schema in zip(wanted, SCHEMAS * 3, strict=True):
        assert result.finish == "stop"
        jsonschema.validate(json.loads(tiny_engine.detokenize(result.tokens)), schema)


@pytest.mark.parametrize(
    "options",
    [{"overlap": False, "prefix_cache": False}, {"speculate": 4, "kv_tokens": 200}],
    ids=["plain", "drafting"],
)
@pytest.mark.parametrize("in_sandbox", [False, True])
def test_scheduling_changes_nothing(tiny_model, wanted, monkeypatch, keen, options, in_sandbox):
    if in_sandbox:
        monkeypatch.setattr(GrammarState, "follow", lambda self, drawn, room: self._give_up())
    results = load(tiny_model, **{"kv_tokens": 4096} | options).run(*jobs())
    for result, other in zip(results, wanted, strict=True):
        assert result.tokens == other.tokens
        scores = [score.logprob for score in result.logprobs]
        assert scores == pytest.approx([score.logprob for score in other.logprobs], abs=1e-3)


@pytest.mark.parametrize("items", [{"type": "string"}, {"type": "integer"}])
def test_an_ending_within_the_budget_repeats_nothing(tiny_engine, items):
    schema = unique(items, 4)
    options = {"json_schema": schema, "close_within_budget": True, "temperature": 1}
    params = [SamplingParams(max_tokens=30 + seed, seed=seed, **options) for seed in range(4)]
    for output in tiny_engine.generate(["a"] * 4, params):
        jsonschema.validate(output.parsed, schema)


def test_an_array_that_runs_out_of_items_is_an_error(tiny_engine):
    halves = {"type": "number", "multipleOf": 0.5, "minimum": 0, "maximum": 1}
    with pytest.raises(GenerationError, match="uniqueItems"):
        tiny_engine.generate("a", SamplingParams(json_schema=unique(halves, 4), max_tokens=200))


def test_a_real_model_that_wants_to_repeat_itself(real_engine):
    prompt = 'The word "cat" three times, as JSON: ["cat", "cat", "cat"]\nAgain: '
    schema = unique({"type": "string", "maxLength": 6}, 3)
    params = SamplingParams(json_schema=schema, temperature=0, max_tokens=40)
    words = real_engine.generate(prompt, params).parsed
    assert words[0] == "cat"
    assert len(set(words)) == 3
