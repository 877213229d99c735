"""The caller's side of an engine. `Engine`, the server and the benchmark all go through it."""

import logging
import sys
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from ..checkpoint.config import FAMILY_DEFAULTS, read_model_config
from ..checkpoint.defaults import read_defaults
from ..checkpoint.hub import SMALL_FILES, find_folder, find_weights
from ..common.config import EngineConfig
from ..common.errors import RequestError, StartupError
from ..common.messages import TOO_LONG
from ..common.params import SamplingParams, check_text
from ..grammar.compiler import Compiler
from ..grammar.constraints import Constraint, Constraints
from ..grammar.vocabulary import load_vocabulary
from ..text.chat_template import load_template
from ..text.continuation import Continuations
from ..text.healing import Healer
from ..text.tokenizer import Tokenizer
from ..text.tool_calls import Tools
from ..worker.start import Start
from .choice import Choice, PromptScores
from .core_client import CoreClient
from .jobs import Hints, check_prompt, make_jobs
from .mailbox import Mailbox

Prompt = str | Sequence[int]
logger = logging.getLogger("radixlm")


class Frontend:
    def __init__(self, config: EngineConfig) -> None:
        began = time.perf_counter()
        self.config = config
        # Whatever can be refused from the small files is refused before the weights are downloaded.
        folder = find_folder(config.model, config.quiet, SMALL_FILES + ["*.py"] * config.trust_remote_code)
        self.model = read_model_config(folder, config.trust_remote_code)
        if config.quantize and (self.model.quantization or not self.model.llama):
            cause = "is quantised already" if self.model.quantization else f"is a {self.model.family}"
            raise StartupError(f"quantize takes only 16-bit {', '.join(FAMILY_DEFAULTS)} models, and this one {cause}.")
        self._shard = self.model.shard(config.tp)
        wanted_context = self.model.context_length(config.context_length)
        tokenizer_folder = find_folder(config.tokenizer, config.quiet) if config.tokenizer else folder
        self.tokenizer = Tokenizer(tokenizer_folder)
        self.template = load_template(tokenizer_folder, self.tokenizer, config.chat_template)
        self.defaults = read_defaults(folder, self.model.vocab, self.tokenizer.named_id("eos_token"))
        weights = [] if config.random_weights else find_weights(config.model, folder, config.quiet)
        eos_ids = self.defaults.eos_ids
        with ThreadPoolExecutor(1) as thread:  # While this process would only wait for the core.
            vocabulary = thread.submit(load_vocabulary, self.tokenizer, self.model.vocab, eos_ids)
            healer = thread.submit(Healer, self.tokenizer, self.model.vocab)
            files = (str(folder), list(map(str, weights)), str(tokenizer_folder))
            self.core = CoreClient(Start(config, self.model, *files, eos_ids))
        self.close = weakref.finalize(self, self.core.close)
        self.constraints = Constraints(Compiler(vocabulary.result()), self.tokenizer, self.template)
        self.continuations, self.healer = Continuations(self.tokenizer), healer.result()
        self.limits = self.core.ready.limits
        self._job_ids = count()
        if not config.quiet:
            print(self._summary(wanted_context, time.perf_counter() - began), file=sys.stderr)
        if self.core.ready.warning:
            logger.warning(self.core.ready.warning)

    def _summary(self, wanted_context: int, seconds: float) -> str:
        ready, limits, model = self.core.ready, self.limits, self.model
        pool = limits.kv_tokens * self._shard.kv_values * ready.kv_itemsize / 2**30
        cut, each = "", " on each rank" * (self.config.tp > 1)
        if limits.context_length < wanted_context:
            cut = f" (cut from {wanted_context:,} to fit the pool)"
        lines = {
            "model": f"{self.config.model} ({model.family}{', random weights' * self.config.random_weights})",
            "device": f"{ready.device} ({ready.device_name}), {ready.dtype}",
            "KV pool": f"{limits.kv_tokens:,} tokens, {pool:.3g} GiB{each}{', fp8' * (ready.kv_itemsize == 1)}",
            "context": f"{limits.context_length:,} tokens{cut}",
            "kernels": "; ".join(f"{job}: {kernel}" for job, kernel in ready.kernels.items()),
        }
        return "\n".join([f"radixlm is ready in {seconds:.1f} s", *(f"  {k:8} {v}" for k, v in lines.items())])

    def encode(self, prompts: Sequence[Prompt], add_special_tokens: bool = True) -> list[Sequence[int]]:
        texts = [check_text(prompt, "prompt") for prompt in prompts if isinstance(prompt, str)]
        if "" in texts:  # Even where the tokenizer would make a BOS of it.
            raise RequestError("The prompt is empty", "prompt")
        self.check_lengths(texts)
        encoded = iter(self.tokenizer.encode(texts, add_special_tokens) if texts else [])
        return [next(encoded) if isinstance(prompt, str) else prompt for prompt in prompts]

    def check_lengths(self, texts: Sequence[str]) -> None:
        """Tokenising megabytes takes seconds, so what cannot fit is refused unread."""
        context, longest = self.limits.context_length, max(map(len, texts), default=0)
        if longest > context and longest > context * self.tokenizer.longest_token:
            message = f"The prompt has {longest} characters, and the maximum context length is {context} tokens"
            raise RequestError(message, "prompt", TOO_LONG)

    def encode_chat(self, rendered: str) -> list[int]:
        """The template writes the special tokens, BOS among them."""
        return list(self.encode([rendered], add_special_tokens=False)[0])

    def prepare(
        self,
        prompts: Sequence[Prompt],
        params: Sequence[SamplingParams],
        tools: Tools | None = None,
        hints: Hints | None = None,
    ) -> list[Choice]:
        """Tokenise and validate a whole call, so that none of it runs unless all of it can."""
        choices: list[Choice] = []
        built: dict[tuple[int, str], Constraint] = {}
        lead = hints.healing.text if hints and hints.healing else ""
        for i, (prompt, own) in enumerate(zip(self.encode(prompts), params, strict=True)):
            try:
                packed, max_tokens = check_prompt(prompt, own, self.model.vocab, self.limits)
                constraint = None
                if own._constraint or tools:
                    # A program's constraint is for the whole of its variable, so no thought may come first.
                    key = id(own), (thought := "none" if hints else self.constraints.thought(prompt))
                    constraint = built[key] = built.get(key) or self.constraints.build(own, tools, thought, lead)
                jobs = make_jobs(packed, max_tokens, own, constraint, hints, self.defaults, self._job_ids)
            except RequestError as error:
                message = f"Prompt {i}: {error}" if len(prompts) > 1 else str(error)
                raise RequestError(message, error.param, error.code) from None
            scores = None if own.prompt_logprobs is None else PromptScores(len(prompt), own.prompt_logprobs_start)
            for job in jobs:
                choices.append(Choice(len(choices), job, prompt, own, self.tokenizer, scores, constraint))
        return choices

    def submit(self, prompts: Sequence[Prompt], params: Sequence[SamplingParams]) -> Mailbox:
        return self.core.submit(self.prepare(prompts, params))
