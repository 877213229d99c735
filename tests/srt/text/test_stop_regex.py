"""The streaming search for `stop_regex`, against Python's `re` on each beginning of the text."""

import itertools
import random
import re

import pytest

from radixlm_srt import RequestError, SamplingParams
from radixlm_srt.text.stop_regex import scanner as scanner_module
from radixlm_srt.text.stop_regex.request import StopPatterns
from radixlm_srt.text.stop_regex.steps import Stepper, TooSlow

CHARACTERS = [
    "a",
    "b",
    "A",
    " ",
    r"\n",
    ".",
    "[ab]",
    "[^a]",
    r"\w",
    r"\s",
    "é",
    "(?i:a)",
    r"(?a:\w)",
]
PLACES = [r"\b", r"\B", "^", "(?m:^)", "(?m:$)", r"\Z", "(?<=a)", "(?<!ab)", "(?<=a |bb)", "(?!a)"]
REPEATS = ["*", "+", "?", "*?", "+?", "??", "{2}", "{1,3}", "{0,2}?"]


@pytest.fixture(autouse=True)
def ample_time(monkeypatch):
    monkeypatch.setattr(scanner_module, "RESERVE_SECONDS", 60)


def random_pattern(rng, depth=2):
    """One that takes at least a character: engines differ on repeating what matches nothing."""
    parts = [rng.choice(CHARACTERS)]
    for _ in range(rng.randint(0, 3)):
        part = rng.choice(CHARACTERS)
        if depth and rng.random() < 0.3:
            part = f"(?:{random_pattern(rng, depth - 1)}|{random_pattern(rng, depth - 1)})"
        if rng.random() < 0.5:
            part += rng.choice(REPEATS)
        parts.append(part if rng.random() < 0.8 else rng.choice(PLACES))
    rng.shuffle(parts)
    return "".join(parts)


def first_match(patterns, text):
    """The text before the first match that the text has gone past, and that match."""
    for end in range(1, len(text) + 2):
        found = [re.search(pattern, text[:end]) for pattern in patterns]
        if counted := [match for match in found if match and match.end() < end]:
            match = min(counted, key=re.Match.start)
            return text[: match.start()], match[0]
    return text, None


def new_scanner(patterns, **options):
    return StopPatterns().scanner(SamplingParams(stop_regex=patterns, **options))


def scan(patterns, pieces, **options):
    scanner = new_scanner(patterns, **options)
    passed = ""
    for piece in pieces:
        passed += scanner.push(piece)
        if scanner.matched is not None:
            return passed, scanner.matched
    return passed + scanner.flush(), scanner.matched


def test_random_patterns_match_as_in_python():
    rng = random.Random(0)
    matches = 0
    for _ in range(1500):
        patterns = [random_pattern(rng) for _ in range(rng.randint(1, 2))]
        pieces = ["".join(rng.choices("aabbA é\n", k=rng.randint(1, 4))) for _ in range(5)]
        wanted = first_match(patterns, "".join(pieces))
        assert scan(patterns, pieces) == wanted, (patterns, pieces)
        matches += wanted[1] is not None
    assert 500 < matches < 1400


@pytest.mark.parametrize(
    ("pattern", "text", "before", "match"),
    [
        (r"\n(?=Question \d)", "a\nQuest\nQuestion 2: b", "a\nQuest", "\n"),
        (r"fox(?!es)", "foxes, foxed", "foxes, ", "fox"),
        (r"fox(?!es)", "foxes, foxe", "foxes, ", "fox"),
        (r"(?=\w*\d)(?=\w*z)\b\w+", "az a1 1az.", "az a1 ", "1az"),
        (r"(?<!Mr)\.", "Mr. Fox. Dog", "Mr. Fox", "."),
        (r"end$", "ends end\nmore", "ends ", "end"),
        (r"(?x) a \s b  # a comment", "ab a b", "ab ", "a b"),
        (r"(a*)*b", "xaaab.", "x", "aaab"),
        (r"x*", "abc", "", ""),
        (r"(?!)|(){999999999}z", "abz", "ab", "z"),
    ],
)
def test_look_arounds_and_odd_patterns(pattern, text, before, match):
    assert scan(pattern, text) == scan(pattern, [text]) == (before, match)


def test_only_what_may_begin_a_match_is_held_back():
    scanner = new_scanner(r"Step \d+:")
    passed = [scanner.push(piece) for piece in ("One. St", "op. Step 1", "2 is", " Step")]
    assert passed == ["One. ", "Stop. ", "Step 12 is", " "]
    assert scanner.flush() == "Step"


def test_patterns_beside_the_other_options():
    assert scan(r"\d+", "a 12 b", include_stop=True) == ("a 12", "12")
    assert scan(r"\d+", "a; 12 b", stop=";") == ("a", ";")
    assert scan(r"\d+", "a 12; b", stop=";") == ("a ", "12")

    scanner = new_scanner(r"\d")
    assert scanner.push("a1", may_stop=False) + scanner.push("b2c") == "a1b"


@pytest.mark.parametrize("pattern", [".*FINAL", "(a|a?)+b", r"(\w+\s?)+!"])
def test_a_long_text_takes_no_more_steps_than_a_short_one(pattern, monkeypatch):
    steps = itertools.count()
    step = Stepper.step
    monkeypatch.setattr(Stepper, "step", lambda self: (next(steps), step(self))[1])
    assert scan(pattern, ["aaaa"] * 2000) == ("a" * 8000, None)
    assert next(steps) < 10


def test_a_search_that_uses_up_its_time_fails(monkeypatch):
    monkeypatch.setattr(scanner_module, "RESERVE_SECONDS", 0.01)
    with pytest.raises(TooSlow, match="too long"):
        scan(".*a.{1000}!", ["".join(random.Random(0).choices("ab", k=10_000))])


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(a", "not a regular expression"),
        ("(?au)a", "not a regular expression"),
        (r"(a)\1", "back-reference"),
        ("(?>a)", "atomic"),
        ("(?=(?=a))", "inside another"),
        ("(a{99}){99}", "2048 parts"),
        ("a{99999999999}", "too large"),
        ("(" * 500 + ")" * 500, "too large"),
        ([""], "1 to 1024"),
        (["a"] * 33, "at most 32"),
    ],
)
def test_a_refusal_names_its_cause(pattern, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        new_scanner(pattern)
    assert refusal.value.param == "stop_regex"
