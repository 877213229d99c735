"""The language's `gen`: continues a program's text, and says which of the new ids are settled."""

from array import array
from collections.abc import Sequence

from ...common.outputs import Output
from ...common.params import SamplingParams
from ...frontend.choice import Choice
from ...frontend.jobs import ProgramPart
from ...frontend.tools import ToolChoice, read_tools
from ...text.formats import Tools
from ...text.healing import Healing
from ...text.marks import unmarked
from ...text.pipeline import TextPipeline
from ...text.tokenizer import Tokenizer
from ..service import Json, Prepared, Service
from ..sglang.params import native_params, read_sampling
from ..sglang.result import Result
from .bodies import GenBody
from .images import expand_images
from .settled import TurnEnd, count_characters, find_fork, find_turn_end, pack_ids, read_settled

DEFAULT_PARAMS = SamplingParams()


def gen_call(service: Service, fields: Json) -> Prepared:
    frontend = service.frontend
    body = service.read(fields, GenBody)
    settled = read_settled(service, body)
    params = native_params(
        read_sampling(service, body.sampling_params | {"n": 1}),
        return_logprob=body.return_logprob,
        logprob_start_len=body.logprob_start_len,
        top_logprobs_num=body.top_logprobs_num,
        lora_path=body.lora,
        cache_salt=body.cache_salt,
        priority=body.priority,
    )
    text, images = expand_images(service, body)
    new_ids = frontend.continuations.encode(text, settled.text_start, body.cache_salt)
    prompt = settled.ids + new_ids

    tools = None
    healing = None
    if body.tools is not None:
        tools = callable_tools(body.tools, body.must_call)
        params = service.within_context(params, len(prompt))  # as a chat's reply is
    elif body.heal and new_ids and len(prompt) > 1:
        # Only a token of the new text can be taken back, and the prompt must keep at least one.
        healing = _healing(service, unmarked(body.text), params, last_token=prompt[-1])
    whole_reply = body.tools is not None
    leading_space = (
        body.leading_space and not whole_reply and _ends_in_word(frontend.tokenizer, prompt)
    )
    fork_point = find_fork(service, prompt, body.fork_bytes)
    program = ProgramPart(body.lease, healing, whole_reply, leading_space, fork_point)
    (choice,) = service.prepare([images.placed(prompt)], [params], tools, program)

    speller = frontend.tokenizer if body.return_text_in_logprobs else None
    result = Result(body.lease, prompt, params, speller, new_list=list)
    writer = GenWriter(
        choice,
        prompt,
        known_ids=len(settled.ids),
        turn_end=find_turn_end(service, body.text, new_ids) if body.chat else None,
        result=result,
        tokenizer=frontend.tokenizer,
        returns_ids=body.return_token_ids,
    )
    return Prepared([choice], writer, body.stream)


def callable_tools(entries: Sequence[Json], must_call: bool) -> Tools | None:
    return read_tools(entries, ToolChoice("required" if must_call else "auto"))


def _ends_in_word(tokenizer: Tokenizer, prompt: "array[int]") -> bool:
    """Whether there is text, and it ends in something other than whitespace."""
    return bool(prompt) and not tokenizer.token_bytes(prompt[-1])[-1:].isspace()


def _healing(
    service: Service, text: str, params: SamplingParams, last_token: int
) -> Healing | None:
    """How to take back the prompt's last token and draw it again, if that should be done."""
    if params.max_tokens == 0 or params.prompt_logprobs is not None:
        return None
    healing = service.frontend.healer.healing(last_token)
    if healing and not text.endswith(healing.text):  # The tokenizer has normalised it.
        return None
    return healing


class GenWriter:
    """Writes events whose ``text`` is what is new. Only the last has the logprobs and the ids."""

    def __init__(
        self,
        choice: Choice,
        prompt: "array[int]",
        known_ids: int,
        turn_end: TurnEnd | None,
        result: Result,
        tokenizer: Tokenizer,
        returns_ids: bool,
    ) -> None:
        """``known_ids`` is how many of the prompt's ids the program has already."""
        self._known_ids = known_ids
        self._turn_end = turn_end
        self._returns_ids = returns_ids
        self._choice = choice
        self._prompt = prompt
        self._result = result
        self._tokenizer = tokenizer
        # How many of the prompt's tokens come before the output. Healing takes back the last.
        self._prompt_tokens = choice.job.prompt_length
        self._begun = False
        self._redrawn = False  # The first draw was the very token that healing took back.

    def whole(self, outputs: list[Output]) -> Json:
        (output,) = outputs
        (event,) = self.events(output)
        return event

    def events(self, output: Output) -> list[Json]:
        if output.token_ids and not self._begun:
            self._begun = True
            if output.token_ids[0] == self._choice.job.healed:
                self._return_to_prompt(output)

        so_far = self._result.add(output)
        meta = so_far["meta_info"] | {"prompt_tokens": self._prompt_tokens}
        del meta["id"]
        if self._redrawn and self._choice.forced[0]:
            meta["forced_tokens"] -= 1

        if not output.finish_reason:
            counts = {name: value for name, value in meta.items() if "logprobs" not in name}
            return [{"text": output.text, "meta_info": counts}]
        computed = count_characters(self._tokenizer, self._prompt[output.cached_tokens :])
        settled = self._settle(
            so_far["output_ids"],
            so_far["text"],
            ends_in_stop_token=isinstance(output.matched_stop, int),
        )
        event = {"text": output.text, "meta_info": meta, "computed": computed, **settled}
        if self._turn_end:
            event["turn_end"] = self._turn_end._asdict()
        if self._returns_ids:
            new_prompt = self._prompt[self._known_ids : self._prompt_tokens]
            event["all_new_ids"] = pack_ids(new_prompt + array("i", so_far["output_ids"]))
            event["sampled"] = [not forced for forced in self._forced_flags()]
        return [event]

    def last_events(self) -> list[Json]:
        return []

    def _return_to_prompt(self, output: Output) -> None:
        """Move the first token drawn from the output to the prompt, where it came from."""
        self._redrawn = True
        self._prompt_tokens += 1
        del output.token_ids[0]
        if output.logprobs:
            del output.logprobs[0]

    def _forced_flags(self) -> list[bool]:
        """For each token of the output, whether a grammar dictated it."""
        return self._choice.forced[1:] if self._redrawn else self._choice.forced

    def _settle(self, ids: list[int], text: str, ends_in_stop_token: bool) -> Json:
        """Settle the ids up to the last token that lies whole within the text.

        A stop string may cut a token. The result also says how many characters are left over, and
        which ranges of the text a grammar dictated.
        """
        taken_back = self._prompt[self._prompt_tokens :]
        prompt = self._prompt[: self._prompt_tokens] if taken_back else self._prompt
        forced_flags = self._forced_flags()
        most_settled = len(ids) - 1 if ends_in_stop_token else len(ids)
        pipeline = TextPipeline(self._tokenizer, prompt, DEFAULT_PARAMS)

        # Offsets count characters of the text. The ids begin before it, with what was taken back.
        end = -count_characters(self._tokenizer, taken_back)
        settled_end = end
        settled_count = 0
        forced_ranges = []
        for count, (token, forced) in enumerate(zip(ids, forced_flags, strict=True), start=1):
            start = end
            end += len(pipeline.push(token, may_stop=False))
            if forced:
                forced_ranges.append((max(start, 0), max(end, 0)))
            within_text = count <= most_settled and end <= len(text)
            # A last space is left as text, so that it can join the word that follows.
            ends_in_space = self._tokenizer.token_bytes(token).endswith(b" ")
            if within_text and pipeline.between_characters and not ends_in_space:
                settled_count = count
                settled_end = end

        return {
            "ids": pack_ids(prompt[self._known_ids :] + array("i", ids[:settled_count])),
            "unsettled": len(text) - settled_end,
            "forced": forced_ranges,
        }
