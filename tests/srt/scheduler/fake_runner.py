"""A fake model for the scheduler's tests, whose next token is a hash of the slots it reads."""

import random
from collections import deque
from concurrent.futures import Future

from driver import Driver
from radixlm_srt.common.config import EngineConfig
from radixlm_srt.common.messages import Limits
from radixlm_srt.common.outputs import Logprob
from radixlm_srt.grammar.compiler import Compiler
from radixlm_srt.scheduler.loop import StepLoop
from radixlm_srt.scheduler.step import NOT_FINITE_TOKEN, Ended, StepResult

VOCAB = 5  # Small, so that prompts and outputs often coincide.
LINE_BREAK = 3
BAD_TOKEN = 99  # Its logits are not finite.
IMAGE_TOKEN = 7
MOSTLY_LOOPS = 2  # a seed with which drafts are right for a while
ONLY_LOOPS = 3  # a seed with which they are always right


def next_token(context, seed):
    drawn = hash((*context, seed))
    loops = seed == ONLY_LOOPS or (seed == MOSTLY_LOOPS and drawn % 7 != 0)
    return len(context) % 3 if loops else drawn % VOCAB


def prefix_hashes(tokens, salt):
    """What the slots of these tokens should hold."""
    return [hash((salt, *tokens[: i + 1])) for i in range(len(tokens))]


def prompt_of(job):
    return list(memoryview(job.prompt).cast("i"))


def as_read(job):
    """The prompt as the model reads it: each of an image's positions has its own embedding."""
    tokens = prompt_of(job)
    for image in job.images:
        positions = [at for start, end in image.runs for at in range(start, end)]
        for offset, position in enumerate(positions):
            tokens[position] = (image.file, offset)
    return tokens


def expected(job):
    """The job's output, worked out without a scheduler."""
    tokens = as_read(job)
    for _ in range(job.max_tokens):
        tokens.append(next_token(prefix_hashes(tokens, job.cache_salt), job.seed))
        if tokens[-1] in job.stop_ids:
            break
    return tokens[job.prompt_length :]


class FakeRunner:
    """Stores in each slot a hash of its whole prefix.

    As on a GPU, work is only queued until someone waits for it.
    """

    def __init__(self, window=0):
        """With a ``window``, each token's hash is kept in a pool of windows too."""
        self.steps = []
        self._window = window
        self._states = {0: []}  # by slot: all that each has read
        self._window_kv = {}  # by slot
        self._window_slots = {}  # by row, and then by position
        self._queue = []
        self._kv = {}  # by slot
        # By row.
        self._tokens = {}
        self._slots = {}
        self._last_drafted = {}
        self._embedded = {}  # and then by position
        # Images
        self.embeddings = {}  # by digest
        self.decoded = []
        self._decoding = []
        # The tier in host memory
        self.copy_speed = 1.0  # the chance that a copy ends when it is looked at
        self._rng = random.Random(0)
        self._host = ({}, {})  # the main pool and the extras, by slot
        self._copies = {True: deque(), False: deque()}  # by whether they go to the host

    @property
    def computed(self):
        return sum(span.end - span.start for step in self.steps for span in step.spans)

    def poison(self, slots, pool="main"):
        if pool != "main":
            # Such a slot may be freed while a step that reads it is queued.
            contents = self._window_kv if pool == "windows" else self._states
            self._queue.append(lambda: [contents.pop(slot, None) for slot in slots])
            return
        for slot in slots:
            self._kv.pop(slot, None)

    def forward(self, step):
        self.steps.append(step)
        self._queue.append(lambda: self._write(step))

    def sample(self, step, forward, masks):
        result = StepResult({}, {}, {}, {})
        self._queue.append(lambda: self._read(step, result))
        return result, self._queue[-1]

    def is_idle(self):
        return not self._queue

    def wait(self, sampled):
        result, last_work = sampled
        while last_work in self._queue:
            work = self._queue.pop(0)
            work()
        return result

    def decode_image(self, image):
        self.decoded.append(image.file)
        self._decoding.append((Future(), image.file))
        return self._decoding[-1][0]

    def end_decodes(self, chance=1.0):
        for future, file in self._decoding:
            if not future.done() and self._rng.random() < chance:
                future.set_result(file)
        self._decoding = [each for each in self._decoding if not each[0].done()]

    def start_copy(self, copy):
        def marker():
            """The copy may run once the queue has passed this."""

        self._queue.append(marker)
        self._copies[copy.to_host].append((copy, marker))

    def take_ended_copies(self):
        """A copy runs as late as it can, so it reads whatever later steps have left."""
        counts = []
        for copies in self._copies.values():
            counts.append(0)
            while copies and self._rng.random() < self.copy_speed:
                copy, marker = copies.popleft()
                self.wait((None, marker))
                self._copy(copy)
                counts[-1] += 1
        return Ended(*counts)

    def _copy(self, copy):
        pools = (self._kv, self._window_kv if self._window else self._states)
        for device, host, moves in zip(pools, self._host, (copy.main, copy.extras), strict=True):
            for slot, host_slot in zip(moves.device.tolist(), moves.host.tolist(), strict=True):
                if copy.to_host:
                    host[host_slot] = device.get(slot, "freed")
                else:
                    assert slot not in device, "a load overwrote a live slot"
                    device[slot] = host[host_slot]

    def _write(self, step):
        for new in step.new_rows:
            self._tokens[new.row] = list(new.tokens)
            self._slots[new.row] = list(new.cached_slots)
            self._embedded[new.row] = {}
            first = len(new.cached_slots) - len(new.window_slots)
            self._window_slots[new.row] = dict(enumerate(new.window_slots, first))
        if step.images:
            self._write_images(step)
        for span in step.spans:
            self._write_span(span)

    def _write_images(self, step):
        for digest in step.images.dropped:
            del self.embeddings[digest]
        self.embeddings |= step.images.encoded
        cells = [(span.row, at) for span in step.spans for at in range(span.start, span.end)]
        for piece in step.images.pieces:
            assert cells[piece.token] == (piece.row, piece.start)
            for at in range(piece.start, piece.end):
                self._embedded[piece.row][at] = (
                    self.embeddings[piece.digest],
                    piece.offset + at - piece.start,
                )

    def _write_span(self, span):
        tokens = self._tokens[span.row]
        slots = self._slots[span.row]
        # A span goes on from the last one's end, less the guesses that were wrong.
        assert 0 <= len(slots) - span.start <= self._last_drafted.get(span.row, 0)
        self._last_drafted[span.row] = span.drafted
        slots[span.start :] = span.slots
        if span.forced:
            tokens[span.forced.start :] = span.forced.tokens
        assert min(tokens) >= 0, "an image's key reached the model"
        if span.job.images:
            tokens = self._with_images(span, tokens)
        for position, slot in enumerate(span.slots, span.start):
            assert slot not in self._kv, "a live slot was overwritten"
            self._kv[slot] = hash((span.job.cache_salt, *tokens[:position], tokens[position]))
        for position, slot in enumerate(span.window_slots or (), span.start):
            assert slot not in self._window_kv, "a live window slot was overwritten"
            self._window_slots[span.row][position] = slot
            self._window_kv[slot] = self._kv[slots[position]]

    def _with_images(self, span, tokens):
        """A row's tokens, with what the step gives for the span's images."""
        for image in span.job.images:
            assert not (image.both_ways and any(a < span.end < b for a, b in image.runs))
        earlier = as_read(span.job)[: span.start]
        embedded = self._embedded[span.row]
        later = enumerate(tokens[len(earlier) :], len(earlier))
        return earlier + [embedded.get(at, token) for at, token in later]

    def _read(self, step, result):
        self._check_groups(step)
        self._run_states(step)
        for span in step.spans:
            tokens = self._tokens[span.row]
            context = self._context(span.row)
            if self._window:
                self._check_window(span, context)
            if span.scored:
                scores = [Logprob(tokens[at + 1], context[at], []) for at in span.scored]
                result.scores[span.job.id] = scores
            if span.samples:
                first, *after_draft = self._draw(span, context)
                result.tokens[span.job.id] = first
                result.after_drafts[span.job.id] = [(token, None) for token in after_draft]

    def _run_states(self, step):
        """Each run must begin from a state that has read its row's text, no more and no less."""
        used = set()
        written = set()
        for span in step.spans:
            sources = {run.source for run in span.runs}
            targets = {run.target for run in span.runs}
            assert not (targets & used or sources & written or 0 in targets), "spans race"
            used |= sources | targets
            written |= targets
            assert not span.runs or span.runs[-1].end == span.end

            context = self._context(span.row)
            start = span.start
            for run in span.runs:
                assert self._states[run.source] == context[:start]
                assert run.end > start
                self._states[run.target] = context[: run.end]
                start = run.end

    def _check_window(self, span, context):
        """The pool of windows has the same tokens, as far back as the span reads."""
        slots = self._window_slots[span.row]
        first = max(span.start - self._window + 1, 0)
        assert [self._window_kv[slots[at]] for at in range(first, span.end)] == context[first:]

    def _check_groups(self, step):
        """The rows of a group that are in the step read the same KV, as far as the group goes."""
        rows_in_step = {span.row for span in step.spans}
        for group in step.groups:
            rows = rows_in_step.intersection(group.rows)
            prefixes = {tuple(self._context(row)[: group.end]) for row in rows}
            assert len(prefixes) <= 1
            assert all(len(prefix) == group.end for prefix in prefixes)

    def _context(self, row):
        return [self._kv[slot] for slot in self._slots[row]]

    def _draw(self, span, context):
        """The draw at each drafted position and at the span's end. Each is written to the row."""
        tokens = self._tokens[span.row]
        draws = []
        for end in range(span.end - span.drafted, span.end + 1):
            token = next_token(context[:end], span.job.seed)
            tokens[end : end + 1] = [token]
            draws.append(NOT_FINITE_TOKEN if BAD_TOKEN in tokens[:end] else token)
        return draws


def spell(token):
    return b"\n" if token == LINE_BREAK else b"word"


def fake(
    kv_tokens=256,
    rows=8,
    step_tokens=64,
    window=0,
    window_tokens=0,
    states=0,
    host_tokens=0,
    host_extras=0,
    image_tokens=0,
    **options,
):
    """A driver over a `FakeRunner`. The options are the engine's."""
    runner = FakeRunner(window)
    limits = Limits(
        kv_tokens,
        context_length=kv_tokens,
        max_running=rows,
        step_tokens=step_tokens,
        vocab=64,
        window_tokens=window_tokens,
        window=window,
        state_slots=states,
        host_tokens=host_tokens,
        host_extras=host_extras,
        image_tokens=image_tokens,
    )
    loop = StepLoop(runner, limits, EngineConfig(model="", **options), Compiler("none"), spell)
    driver = Driver(loop, runner.poison)
    driver.runner = runner
    if image_tokens:  # The loop would sleep here, while threads decode.
        loop.scheduler.images.wait = lambda seconds: runner.end_decodes(chance=0.5)
    return driver
