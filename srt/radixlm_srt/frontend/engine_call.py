"""One call of an `Engine`: its prompts become choices, and their outputs become its result."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..common.errors import GenerationError, RequestError
from ..common.outputs import Output
from ..common.params import SamplingParams
from ..text.formats import ReplyParser, Tools
from .chat_outputs import ReplyFields
from .choice import Choice
from .frontend import CallCache, Frontend, Prompt, numbered
from .mailbox import failure_of


class Item(NamedTuple):
    """One of a call's prompts, as the frontend takes it."""

    prompt: Prompt
    tools: Tools | None = None
    new_parser: Callable[[], ReplyParser] | None = None  # for a chat


@dataclass
class EngineCall:
    """A validated call that has not been sent yet. Each of its places is one of its results."""

    is_list: bool  # whether it was given a list of prompts
    return_exceptions: bool
    choices: list[Choice] = field(default_factory=list)
    refused: dict[int, RequestError] = field(default_factory=dict)  # by place

    @property
    def place_count(self) -> int:
        return len(self.choices) + len(self.refused)

    def add_all(
        self,
        frontend: Frontend,
        make_item: Callable[[int], Item],
        params: Sequence[SamplingParams],
    ) -> None:
        """Validate each prompt, which ``make_item`` gives by its number, and make its choices."""
        cache = CallCache()
        for number, own_params in enumerate(params):
            try:
                self._add(frontend, make_item(number), own_params, cache)
            except RequestError as error:
                self._refuse(numbered(error, number, count=len(params)), places=own_params.n)

    def _add(
        self, frontend: Frontend, item: Item, params: SamplingParams, cache: CallCache
    ) -> None:
        for choice in frontend.prepare([item.prompt], [params], item.tools, cache=cache):
            choice.index = self.place_count
            if item.new_parser:
                choice.complete = ReplyFields(item.new_parser()).add_to
            self.choices.append(choice)

    def _refuse(self, error: RequestError, places: int) -> None:
        if not self.return_exceptions:
            raise error from None
        for _ in range(places):
            self.refused[self.place_count] = error

    def outputs_despite(self, error: GenerationError) -> list[Output]:
        """The outputs of a call in which a request failed, if the caller asked for them."""
        if not self.return_exceptions:
            raise error
        return error.outputs

    def result(self, outputs: list[Output]) -> Any:
        """Put each output or error in its place."""
        by_place: dict[int, Output | Exception] = dict(self.refused)
        for choice, output in zip(self.choices, outputs, strict=True):
            by_place[choice.index] = failure_of(choice, [output]) if choice.error else output
        results = [by_place[place] for place in range(self.place_count)]
        return results if self.is_list or len(results) > 1 else results[0]


def encode_together(frontend: Frontend, prompts: Sequence[Any]) -> Sequence[Any]:
    """Tokenise the texts at once, which is faster. If one is refused, all are left as they are."""
    with suppress(RequestError):
        return frontend.encode(prompts)
    return prompts
