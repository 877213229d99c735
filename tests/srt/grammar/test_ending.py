"""Forced text and the search for an ending, against interegular's automata. Also its hints."""

import json
import re

import interegular
import pytest

from radixlm_srt import SamplingParams
from radixlm_srt.grammar.ending import EndingSearch
from radixlm_srt.grammar.hints import find_hints
from radixlm_srt.grammar.state import GrammarState

MAX_TOKENS = 60
REGEXES = [
    r"the (quick|lazy) (fox|dog) [0-9]{2}-[a-c]+ over",
    r"[a-z]+@[a-z]+\.(com|io)",
    r"(the other|the fox sleeps|there)(, and then (a|bb)){1,3}!",
    r"(x|y)*x(x|y){3}z",
    r"城市:(北京|北亭)[0-9]",
]


def ways_on(automaton, text):
    """How many characters may follow the text. Ending there counts as one more way."""
    alphabet = automaton.alphabet
    state = automaton.initial
    for char in text:
        state = automaton.map[state][alphabet[char]]
    ways = 1 if state in automaton.finals else 0
    for transition, target in automaton.map.get(state, {}).items():
        if automaton.islive(target):
            ways += len(alphabet.by_transition[transition])
    return ways


def shortest_match_length(automaton):
    states = {automaton.initial}
    length = 0
    while not states & automaton.finals:
        states = {target for state in states for target in automaton.map.get(state, {}).values()}
        length += 1
    return length


def replay(engine, state, token_ids):
    """Follow an output through its grammar. Returns the text before each forced character."""
    ids = []
    before_forced = []
    drawn = None
    while True:
        unforced = ids if drawn is None else [*ids, drawn]
        start = len(engine.detokenize(unforced))
        added = state.follow(drawn, room=MAX_TOKENS - len(ids))
        assert added or drawn is None
        ids += added
        text = engine.detokenize(ids).rstrip("\ufffd")
        before_forced += [text[:at] for at in range(start, len(text))]
        if len(ids) >= len(token_ids):
            break
        drawn = token_ids[len(ids)]
    assert ids == token_ids
    return before_forced


@pytest.mark.parametrize("regex", REGEXES)
def test_forced_text_and_endings_agree_with_interegular(tiny_engine, regex):
    automaton = interegular.parse_pattern(regex).to_fsm().reduce()
    constraints = tiny_engine._frontend.constraints
    vocabulary = constraints._compiler.vocabulary
    grammar = constraints.build(SamplingParams(regex=regex), tools=None, thought="none").grammar
    compiled = constraints._compiler.compile(grammar, closable=True).result()

    before_forced = []
    params = SamplingParams(regex=regex, n=8, seed=0, max_tokens=MAX_TOKENS)
    for output in tiny_engine.generate("a", params):
        state = GrammarState(compiled._replace(letters=None), vocabulary, jump_forward=True)
        before_forced += replay(tiny_engine, state, output.token_ids)
        assert output.finish_reason == "length" or re.fullmatch(regex, output.text)
    assert all(ways_on(automaton, text) == 1 for text in before_forced)
    assert before_forced or "[a-z]+" in regex or "*" in regex

    search = EndingSearch(compiled.letters, vocabulary.eos_letter, compiled.hints, effort=20_000)
    ending = search.shorten(search.find(longest=999))
    assert len(bytes(ending).decode()) == shortest_match_length(automaton)


def test_hints_come_from_lark_and_from_schemas_at_any_depth():
    lark = "start: /fox+/ | /a*/ | /(/"
    schema = {"anyOf": [{"items": {"pattern": "^dog$"}}, {"pattern": "fox"}]}
    subgrammars = [{"lark_grammar": lark}, {"json_schema": schema}]
    grammar = json.dumps({"grammars": subgrammars, "awaited": ["[END]"]})
    assert find_hints(grammar) == (b"[END]", b"fox", b"dog")
