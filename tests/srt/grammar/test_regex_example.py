"""Short matches for regexes, and the private names of `re` that they are written with.

If these fail on a new version of Python, its parser has changed: adapt regex_example.py.
"""

import re
from re import _compiler, _parser

import pytest

from radixlm_srt.grammar.regex_example import MAX_LENGTH, shortest_match


def only_node(pattern):
    """The name and the argument of the one node that a pattern parses to."""
    ((opcode, argument),) = _parser.parse(pattern)
    return opcode.name, argument


def spelled(nodes):
    return "".join(chr(code) for _, code in nodes)


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("a", "LITERAL"),
        ("[a-c]", "IN"),
        (r"\d", "IN"),
        (".", "ANY"),
        ("[^a]", "NOT_LITERAL"),
        ("(a)", "SUBPATTERN"),
        ("a+", "MAX_REPEAT"),
        ("a+?", "MIN_REPEAT"),
        ("a++", "POSSESSIVE_REPEAT"),
        ("ab|cd", "BRANCH"),
    ],
)
def test_the_parser_names_its_nodes_as_expected(pattern, name):
    found, _ = only_node(pattern)
    assert found == name


def test_the_parser_lays_out_arguments_as_expected():
    assert only_node("a") == ("LITERAL", ord("a"))

    _, (_group, _flags_on, _flags_off, inner) = only_node("(ab)")
    assert spelled(inner) == "ab"

    _, (least, most, inner) = only_node("a{2,5}")
    assert (least, most, spelled(inner)) == (2, 5, "a")

    _, (_, branches) = only_node("ab|cd")
    assert [spelled(branch) for branch in branches] == ["ab", "cd"]


def test_one_node_compiles_alone_under_the_flags_of_its_pattern():
    nodes = _parser.parse("(?i)x[a-c]")
    character_class = _compiler.compile(_parser.SubPattern(nodes.state, [nodes[1]]))
    assert character_class.match("B")
    assert not character_class.match("x")


@pytest.mark.parametrize(
    ("pattern", "wanted"),
    [
        ("fox海", "fox海"),
        (r"^[x-z]\d\s.[^0]$", "x0 01"),
        ("(?i)[A-C]", "a"),
        ("a{3}b*c+?d++", "aaacd"),
        (r"@(the other|io|com)\.", "@io."),
        ("long one|[北-南]", "long one"),
        ("a(?=b)b", "ab"),
    ],
)
def test_the_match_is_short_and_true(pattern, wanted):
    assert shortest_match(pattern) == wanted.encode()
    assert re.fullmatch(pattern, wanted)


@pytest.mark.parametrize(
    "pattern",
    ["(", r"\p{L}", "[北-南]", "a{99999999999}", f"(ab){{{MAX_LENGTH}}}", "(" * 5000],
    ids=lambda pattern: pattern[:20],
)
def test_a_pattern_that_is_unreadable_or_needs_too_much_has_no_match(pattern):
    assert shortest_match(pattern) is None
