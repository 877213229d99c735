"""Compiles one copy of a grammar, in the thread that asks."""

import threading
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from .ending import EndingSearch, Letters
from .hints import find_hints
from .pace import Pace
from .schema import MAX_PARSER_ITEMS
from .thought_budget import Budget, read_budget
from .unique.letters import SteeredLetters
from .unique.marks import mark_documents
from .unique.steering import Steering
from .vocabulary import Vocabulary

# llguidance recurses, and an overflow would end the process. Only what is touched takes memory.
STACK_BYTES = 2**28
MAX_ERROR_LENGTH = 1000
LONGEST_ENDING = 4096  # bytes. The ending is replayed for each token.
SEARCH_EFFORT = 20_000  # masks, in the search for the shortest document

# In the core, llguidance's own limits on the work for a token hold: some tens of milliseconds.
CORE_LIMITS = LLParserLimits(max_items_in_row=MAX_PARSER_ITEMS, verbose_errors=False)
# A sandbox holds up nobody else, so it allows 25 and 10 times as much.
SANDBOX_LIMITS = LLParserLimits(
    max_items_in_row=MAX_PARSER_ITEMS,
    step_lexer_fuel=5_000_000,
    step_max_items=500_000,
    verbose_errors=False,
)


class GrammarError(ValueError):
    """A grammar cannot be enforced."""


class Source(NamedTuple):
    """What a grammar is compiled from."""

    text: str  # in llguidance's JSON
    closable: bool  # for close_within_budget


class Compiled(NamedTuple):
    """One compiled copy of a grammar. Copy its matchers before they are used.

    Even `deep_copy` shares a matcher's lexer, which has one lock, grows with use and keeps its
    errors. So a busy grammar has a copy for each of several lanes, and a spoilt copy is replaced.
    """

    source: Source
    matcher: LLMatcher
    opening: list[int]  # the tokens that are forced at the start
    lane: int
    pace: Pace  # shared by the grammar's copies
    spoilt: threading.Event  # set when its lexer has failed, or is held by a mask that is late
    steering: Steering | None  # None if no array must be unique
    budget: Budget | None  # of the thought
    # The rest is only for close_within_budget.
    letters: Letters | None = None  # the same grammar, over single bytes
    shortest: list[int] | None = None  # the tokens of the shortest document, if one was found
    hints: tuple[bytes, ...] = ()  # texts that the search for an ending should try

    @property
    def usable(self) -> bool:
        """Whether the core may still use its matchers. If not, a call could wait for a lock."""
        return not (self.pace.slow or self.spoilt.is_set())


def compile_grammar(
    source: Source,
    vocabulary: Vocabulary,
    limits: LLParserLimits,
    lane: int = 0,
    pace: Pace | None = None,
) -> Compiled:
    """Compile a grammar, or raise GrammarError. The thread needs a stack of STACK_BYTES."""
    matcher, opening = _make_matcher(vocabulary.tokens, source.text, limits)
    steering = _make_steering(source.text, vocabulary, limits)
    spoilt = threading.Event()
    budget = read_budget(source.text)
    compiled = Compiled(source, matcher, opening, lane, pace or Pace(), spoilt, steering, budget)
    if not source.closable:
        return compiled

    letters: Letters
    if steering:
        letters = SteeredLetters(steering, vocabulary.probe_letter)
    else:
        letters, _ = _make_matcher(vocabulary.letters, source.text, limits)
    hints = find_hints(source.text)
    search = EndingSearch(letters, vocabulary.eos_letter, hints, SEARCH_EFFORT)
    document = search.find(LONGEST_ENDING)
    shortest = None if document is None else vocabulary.tokenize(search.shorten(document))
    return compiled._replace(letters=letters, shortest=shortest, hints=hints)


def _make_steering(text: str, vocabulary: Vocabulary, limits: LLParserLimits) -> Steering | None:
    marked = mark_documents(text)
    if marked is None:
        return None
    matcher, _ = _make_matcher(vocabulary.letters, marked.grammar, limits)
    return Steering(matcher, marked.roots, vocabulary)


def _make_matcher(
    tokenizer: LLTokenizer, text: str, limits: LLParserLimits
) -> tuple[LLMatcher, list[int]]:
    """Compile a grammar over one tokenizer's tokens, and find the tokens that it opens with."""
    matcher = LLMatcher(tokenizer, text, log_level=0, limits=limits)
    if matcher.is_error():  # llguidance does not raise.
        raise _refusal(matcher.get_error())
    if warnings := matcher.get_grammar_warnings():
        raise _refusal(warnings[0])  # A warning means that some of the grammar is not enforced.

    # Some errors show only in use, so try the grammar as far as its first free choice.
    trial = matcher.deep_copy()
    opening = trial.compute_ff_tokens()
    trial.try_consume_tokens(opening)
    trial.compute_bitmask()
    if trial.is_error():
        raise _refusal(trial.get_error())
    return matcher, opening


def _refusal(problem: str) -> GrammarError:
    # llguidance's advice would name an option that a request cannot set.
    problem, _, _ = problem.partition(". Enable 'coerce_one_of'")
    return GrammarError(problem[:MAX_ERROR_LENGTH])
