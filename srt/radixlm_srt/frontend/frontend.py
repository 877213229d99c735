"""The caller's side of an engine. `Engine`, the server and the benchmark all go through it."""

import logging
import sys
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import count

from msgspec.structs import replace

from ..common.checks import check_text
from ..common.config import EngineConfig
from ..common.errors import RequestError
from ..common.fields import with_fields
from ..common.messages import TOO_LONG
from ..common.params import SamplingParams, constraint_field
from ..grammar.compiler import Compiler
from ..grammar.constraints import Constraint, Constraints
from ..grammar.vocabulary import load_vocabulary
from ..scheduler.image_spans import check_images_fit
from ..text.continuation import Continuations
from ..text.formats import Tools
from ..text.healing import Healer
from ..text.length_bound import LengthBound
from ..text.marks import unmarked
from ..text.stop_regex.request import StopPatterns
from ..worker.start import Start
from .adapters import Adapters
from .choice import Choice, PromptScores
from .core_client import CoreClient
from .image_sources import read_hosts
from .images import ImagePrompt, ImageReader
from .jobs import ProgramPart, check_prompt, fleeting_tokens, make_jobs
from .mailbox import Mailbox
from .model_files import ModelFiles, read_model_files
from .startup_block import startup_block
from .training import Training

Prompt = str | Sequence[int]
# No constraint depends on these, which the prompts of a call may each have their own of.
NOT_IN_CONSTRAINTS = ("lora", "cache_salt", "logprobs", "prompt_logprobs", "prompt_logprobs_start")

# Up to so many characters cost little, and the error can then give the number of tokens.
ALWAYS_TOKENISED = 2**15

logger = logging.getLogger("radixlm")


class CallCache:
    """What one call has compiled, so that its prompts need not each do so."""

    def __init__(self) -> None:
        # By the state of the thought, and the identity of each value in the params.
        self.constraints: dict[tuple[object, ...], Constraint] = {}

    @cached_property
    def stop_patterns(self) -> StopPatterns:
        return StopPatterns()


class Frontend:
    """Starts a core, and turns prompts into the jobs that it runs.

    The core ends when `close` is called, or when nothing refers to the frontend any more.
    """

    def __init__(self, config: EngineConfig) -> None:
        began = time.perf_counter()
        self.config = config
        self._job_ids = count()

        image_hosts = read_hosts(config.image_hosts)
        files = read_model_files(config)
        self.model = files.model
        self.tokenizer = files.tokenizer
        self.template = files.template
        self.defaults = files.defaults

        # A thread indexes the tokens while this process would only wait for the core.
        vocab = self.model.vocab
        with ThreadPoolExecutor(max_workers=1) as thread:
            constraints = thread.submit(_start_constraints, files)
            healer = thread.submit(Healer, self.tokenizer, vocab)
            length_bound = thread.submit(LengthBound, self.tokenizer)
            self.core = _start_core(config, files)
        self.constraints = constraints.result()
        self.close = weakref.finalize(self, _close, self.core, self.constraints)
        self.limits = self.core.ready.limits
        self.adapters = Adapters(files.adapters, self.model, self.core, config.quiet)
        self.training = Training(self.core, self.model)

        self.continuations = Continuations(self.tokenizer)
        self.images = ImageReader(self.core, self.tokenizer, image_hosts)
        self.healer = healer.result()
        self.length_bound = length_bound.result()
        self._announce(seconds=time.perf_counter() - began)

    def encode(
        self, prompts: Sequence[Prompt], add_special_tokens: bool = True
    ) -> list[Sequence[int]]:
        """Tokenise the prompts that are text, all at once. Those that are ids pass unchecked."""
        texts = [check_text(prompt, "prompt") for prompt in prompts if isinstance(prompt, str)]
        if "" in texts:  # Even where the tokenizer would make a BOS of it.
            raise RequestError("The prompt is empty", "prompt")
        self.check_lengths(texts)
        encoded = iter(self.tokenizer.encode(texts, add_special_tokens) if texts else [])
        return [next(encoded) if isinstance(prompt, str) else prompt for prompt in prompts]

    def encode_chat(self, rendered: str) -> list[int]:
        """Tokenise a rendered conversation, whose template wrote the special tokens, even BOS."""
        if not rendered:
            raise RequestError("The prompt is empty", "prompt")
        self.check_lengths([unmarked(rendered)])
        (ids,) = self.tokenizer.encode([rendered], add_special_tokens=False, marked=True)
        return ids

    def check_lengths(self, texts: Sequence[str]) -> None:
        """Refuse text that cannot fit the context, unread: tokenising megabytes takes seconds."""
        context = self.limits.context_length
        for text in texts:
            if len(text) <= max(context, ALWAYS_TOKENISED):
                continue
            is_too_long = (
                self.length_bound.fewest_tokens(text, enough=context) > context
                or len(text) > context * self.tokenizer.longest_token
            )
            if is_too_long:
                message = (
                    f"The prompt has {len(text)} characters, "
                    f"and the maximum context length is {context} tokens"
                )
                raise RequestError(message, "prompt", TOO_LONG)

    def prepare(
        self,
        prompts: Sequence[Prompt],
        params: Sequence[SamplingParams],
        tools: Tools | None = None,
        program: ProgramPart | None = None,
        cache: CallCache | None = None,
    ) -> list[Choice]:
        """Tokenise and validate a whole call, so that none of it runs unless all of it can."""
        choices: list[Choice] = []
        cache = cache or CallCache()
        requests = zip(self.encode(prompts), params, strict=True)
        for number, (prompt, own_params) in enumerate(requests):
            try:
                choices += self._choices(
                    prompt, own_params, tools, program, cache, first_index=len(choices)
                )
            except RequestError as error:
                raise numbered(error, number, count=len(prompts)) from None
        return choices

    def submit(self, prompts: Sequence[Prompt], params: Sequence[SamplingParams]) -> Mailbox:
        """Prepare a call and start it."""
        return self.core.submit(self.prepare(prompts, params))

    def _announce(self, seconds: float) -> None:
        ready = self.core.ready
        if not self.config.quiet:
            block = startup_block(self.config, self.model, self.template, ready, seconds)
            print(block, file=sys.stderr)
        if ready.warning:
            logger.warning(ready.warning)

    def _choices(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        tools: Tools | None,
        program: ProgramPart | None,
        cache: CallCache,
        first_index: int,
    ) -> list[Choice]:
        """Validate one request, and make its ``n`` choices."""
        packed, max_tokens = check_prompt(prompt, params, self.model.vocab, self.limits)
        adapter = self.adapters.choose(params.lora)
        if adapter != params.lora:
            params = with_fields(params, lora=adapter)
        constraint = None
        if constraint_field(params) or tools or params.thinking_budget is not None:
            constraint = self._constraint(prompt, params, tools, program, cache)
        fleeting = 0
        if self.limits.state_slots:
            thought_token = self.tokenizer.backend.token_to_id(self.template.format.thought.open)
            fleeting = fleeting_tokens(prompt, thought_token)
        jobs = make_jobs(
            packed, max_tokens, params, constraint, program, self.defaults, self._job_ids, fleeting
        )

        if isinstance(prompt, ImagePrompt):
            check_images_fit(prompt.images, self.limits)
            jobs = [replace(job, images=prompt.images) for job in jobs]
        scores = None
        if params.prompt_logprobs is not None:
            scores = PromptScores(len(prompt), params.prompt_logprobs_start)
        choices = []
        for index, job in enumerate(jobs, first_index):
            stops = cache.stop_patterns.scanner(params) if params.stop_regex else None
            choice = Choice(index, job, prompt, params, self.tokenizer, scores, constraint, stops)
            choices.append(choice)
        return choices

    def _constraint(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        tools: Tools | None,
        program: ProgramPart | None,
        cache: CallCache,
    ) -> Constraint | None:
        """Build a request's constraint, unless an earlier request of the call has the same one."""
        # A program's constraint is for the whole of its variable, so no thought may come first.
        is_variable = program and not program.whole_reply
        thought = "none" if is_variable else self.constraints.thought(prompt)
        if thought in ("none", "closed") and not (constraint_field(params) or tools):
            return None  # There is only a budget, for a thought that cannot come.
        values = [value for name, value in vars(params).items() if name not in NOT_IN_CONSTRAINTS]
        key = (thought, *map(id, values))
        built = cache.constraints
        if key not in built:
            healed_text = program.healing.text if program and program.healing else ""
            leading_space = program is not None and program.leading_space
            built[key] = self.constraints.build(params, tools, thought, healed_text, leading_space)
        return built[key]


def numbered(error: RequestError, number: int, count: int) -> RequestError:
    """The error of one of a call's ``count`` prompts. If there are several, it says which."""
    message = f"Prompt {number}: {error}" if count > 1 else str(error)
    return RequestError(message, error.param, error.code)


def _start_constraints(files: ModelFiles) -> Constraints:
    vocabulary = load_vocabulary(files.tokenizer, files.model.vocab, files.defaults.eos_ids)
    constraints = Constraints(Compiler(vocabulary), files.tokenizer, files.template)
    constraints.start()
    return constraints


def _close(core: CoreClient, constraints: Constraints) -> None:
    core.close()
    constraints.close()


def _start_core(config: EngineConfig, files: ModelFiles) -> CoreClient:
    """Start the core's process, and wait until it has loaded the model."""
    start = Start(
        config=config,
        model=files.model,
        folder=str(files.folder),
        weights=[str(path) for path in files.weights],
        tokenizer_folder=str(files.tokenizer_folder),
        eos_ids=files.defaults.eos_ids,
        converted_tokenizer=files.converted_tokenizer,
        adapters=files.adapters.by_name,
        adapter_room=files.adapters.room,
    )
    return CoreClient(start)
