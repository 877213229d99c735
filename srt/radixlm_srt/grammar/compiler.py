"""Compiles grammars in threads, into a bounded cache."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from .ending import EndingSearch
from .hints import find_hints
from .schema import MAX_PROPERTIES
from .vocabulary import Vocabulary

MAX_GRAMMAR_BYTES = 2**20
COMPILE_SECONDS = 2
CACHED_GRAMMARS = 128
THREADS = 4
# llguidance recurses, and an overflow would end the process. Only what is touched takes memory.
STACK_BYTES = 2**28
MAX_PARSER_ITEMS = 5 * MAX_PROPERTIES  # that llguidance's parser may hold at one position
MAX_ERROR_LENGTH = 1000
LONGEST_ENDING = 4096  # bytes. The scheduler's loop replays the ending for each token.
SEARCH_EFFORT = 20_000  # masks, in the search for the shortest document


class GrammarError(ValueError):
    """A grammar cannot be enforced."""


class Compiled(NamedTuple):
    """One compiled copy of a grammar. Copy its matchers before they are used.

    Even `deep_copy` shares a matcher's lexer, which has one lock and keeps its errors. So a busy
    grammar is compiled once for each of several lanes, and again after a request has failed in it.
    """

    matcher: LLMatcher
    lane: int
    spoilt: threading.Event  # set when a request has failed in it
    # The rest is only for close_within_budget.
    letters: LLMatcher | None = None  # the same grammar, over single bytes
    shortest: list[int] | None = None  # the tokens of the shortest document, if one was found
    hints: tuple[bytes, ...] = ()  # texts that the search for an ending should try


class Compiler:
    """Compiles each grammar once for each lane, without holding up the thread that asks.

    llguidance releases the GIL while it compiles, and its limits on work end a hopeless grammar.
    """

    def __init__(self, vocabulary: Vocabulary | str) -> None:
        """A string in place of the vocabulary says why there is none. Every grammar then fails."""
        self._vocabulary = vocabulary
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="radixlm-grammar")
        # By (grammar, closable) and then by lane. The least recently used grammar is first.
        self._cache: OrderedDict[tuple[str, bool], dict[int, Future[Compiled]]] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def vocabulary(self) -> Vocabulary:
        if isinstance(self._vocabulary, str):
            raise GrammarError(self._vocabulary)
        return self._vocabulary

    def compile(self, grammar: str, closable: bool, lane: int = 0) -> Future[Compiled]:
        """Start compiling, unless the cache has it. ``closable`` is for close_within_budget."""
        key = (grammar, closable)
        with self._lock:
            lanes = self._cache.setdefault(key, {})
            self._cache.move_to_end(key)
            if lane not in lanes or _is_spoilt(lanes[lane]):
                lanes[lane] = self._submit(grammar, closable, lane)
            if len(self._cache) > CACHED_GRAMMARS:
                self._cache.popitem(last=False)
            return lanes[lane]

    def _submit(self, grammar: str, closable: bool, lane: int) -> Future[Compiled]:
        """Queue the work. The pool may start a thread for it, which must get a large stack."""
        usual_size = threading.stack_size(STACK_BYTES)
        try:
            return self._threads.submit(self._compile, grammar, closable, lane)
        finally:
            threading.stack_size(usual_size)

    def _compile(self, grammar: str, closable: bool, lane: int) -> Compiled:
        vocabulary = self.vocabulary
        matcher = _make_matcher(vocabulary.tokens, grammar)
        spoilt = threading.Event()
        if not closable:
            return Compiled(matcher, lane, spoilt)

        letters = _make_matcher(vocabulary.letters, grammar)
        hints = find_hints(grammar)
        search = EndingSearch(letters, vocabulary.eos_letter, hints, SEARCH_EFFORT)
        document = search.find(LONGEST_ENDING)
        shortest = None if document is None else vocabulary.tokenize(search.shorten(document))
        return Compiled(matcher, lane, spoilt, letters, shortest, hints)


def _is_spoilt(future: Future[Compiled]) -> bool:
    return future.done() and not future.exception() and future.result().spoilt.is_set()


def _make_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Compile a grammar over one tokenizer's tokens, or raise GrammarError."""
    limits = LLParserLimits(max_items_in_row=MAX_PARSER_ITEMS, verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    problem = _find_problem(matcher)
    if problem is not None:
        # Its advice would name an option that a request cannot set.
        problem, _, _ = problem.partition(". Enable 'coerce_one_of'")
        raise GrammarError(problem[:MAX_ERROR_LENGTH])
    return matcher


def _find_problem(matcher: LLMatcher) -> str | None:
    """Ask a new matcher what is wrong with its grammar, since llguidance does not raise."""
    if matcher.is_error():
        return matcher.get_error()
    if warnings := matcher.get_grammar_warnings():
        return warnings[0]  # A warning means that some of the grammar is not enforced.

    # Some errors show only in use, so try the grammar as far as its first free choice.
    trial = matcher.deep_copy()
    trial.compute_bitmask()
    trial.try_consume_tokens(trial.compute_ff_tokens())
    if not trial.is_stopped():
        trial.compute_bitmask()
    return trial.get_error() if trial.is_error() else None
