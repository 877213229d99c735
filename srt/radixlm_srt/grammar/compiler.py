"""Compiles grammars in threads, into a bounded cache."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from .ending import EndingSearch
from .examples import examples
from .schema import MAX_PROPERTIES
from .vocabulary import Vocabulary

MAX_GRAMMAR_BYTES = 2**20
COMPILE_SECONDS = 2
CACHED_GRAMMARS = 128
THREADS = 4
STACK_BYTES = 2**28  # llguidance recurses, and an overflow would end the process. Only what is touched is used.
MAX_ROW_ITEMS = 5 * MAX_PROPERTIES
LONGEST_ENDING = 4096  # bytes. The scheduler's loop replays the ending for each token.
SEARCH_EFFORT = 20_000


class GrammarError(ValueError):
    pass


class Compiled(NamedTuple):
    """Copy a matcher before it is used. Even `deep_copy` shares its lexer, which has one lock and keeps its errors.

    So a busy grammar is compiled once for each of several lanes, and again after a request has failed in it.
    """

    matcher: LLMatcher
    lane: int
    spoilt: threading.Event
    # For close_within_budget: the same grammar over bytes, and the shortest document found, in tokens.
    letters: LLMatcher | None = None
    shortest: list[int] | None = None
    hints: tuple[bytes, ...] = ()


class Compiler:
    """llguidance releases the GIL while it compiles, and its own limits on work end a hopeless grammar."""

    def __init__(self, vocabulary: Vocabulary | str) -> None:
        self._vocabulary = vocabulary
        self._threads = ThreadPoolExecutor(THREADS, "radixlm-grammar")
        self._cache: OrderedDict[tuple[str, bool], dict[int, Future[Compiled]]] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def vocabulary(self) -> Vocabulary:
        if isinstance(self._vocabulary, str):
            raise GrammarError(self._vocabulary)
        return self._vocabulary

    def compile(self, grammar: str, closable: bool, lane: int = 0) -> Future[Compiled]:
        key = grammar, closable
        with self._lock:
            lanes = self._cache[key] = self._cache.pop(key, {})
            future = lanes.get(lane)
            if future is None or (future.done() and not future.exception() and future.result().spoilt.is_set()):
                usual = threading.stack_size(STACK_BYTES)  # The pool may start a thread now.
                try:
                    future = lanes[lane] = self._threads.submit(self._compile, grammar, closable, lane)
                finally:
                    threading.stack_size(usual)
            if len(self._cache) > CACHED_GRAMMARS:
                self._cache.popitem(last=False)
        return future

    def _compile(self, grammar: str, closable: bool, lane: int) -> Compiled:
        vocabulary = self.vocabulary
        matcher = _matcher(vocabulary.tokens, grammar)
        if not closable:
            return Compiled(matcher, lane, threading.Event())
        letters, hints = _matcher(vocabulary.letters, grammar), tuple(examples(grammar))
        search = EndingSearch(letters, vocabulary.eos_letter, hints, SEARCH_EFFORT)
        found = search.any(LONGEST_ENDING)
        shortest = None if found is None else vocabulary.tokenize(search.shorten(found))
        return Compiled(matcher, lane, threading.Event(), letters, shortest, hints)


def _matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    matcher = LLMatcher(
        tokenizer, grammar, log_level=0, limits=LLParserLimits(max_items_in_row=MAX_ROW_ITEMS, verbose_errors=False)
    )
    # llguidance does not raise, and a warning means that it left part of the grammar unenforced.
    problems = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
    if not problems:
        (trial := matcher.deep_copy()).compute_bitmask()
        trial.try_consume_tokens(trial.compute_ff_tokens())
        if not trial.is_stopped():
            trial.compute_bitmask()
        problems = [trial.get_error()] * trial.is_error()
    if problems:
        raise GrammarError(problems[0].partition(". Enable 'coerce_one_of'")[0][:1000])
    return matcher
