"""Counts the tokens of one request, over all its choices."""

from ..common.outputs import Output


class Usage:
    """A prompt counts once, and as cached only as far as none of its choices computed it."""

    def __init__(self, choices_per_prompt: int) -> None:
        self.prompt_tokens = 0
        self.cached_tokens = 0  # of the prompt's
        self.output_tokens = 0
        self.forced_tokens = 0  # of the output's
        self.thought_tokens = 0  # of the output's; a `ChatReader` counts them
        self._choices_per_prompt = choices_per_prompt
        self._cached_by_prompt: dict[int, int] = {}

    def add(self, output: Output) -> None:
        self.output_tokens += len(output.token_ids)
        self.forced_tokens += output.forced_tokens
        prompt_index = output.index // self._choices_per_prompt
        counted = self._cached_by_prompt.get(prompt_index)
        if counted is None:
            self.prompt_tokens += output.prompt_tokens
            self.cached_tokens += output.cached_tokens
            self._cached_by_prompt[prompt_index] = output.cached_tokens
        elif output.cached_tokens < counted:
            self.cached_tokens -= counted - output.cached_tokens
            self._cached_by_prompt[prompt_index] = output.cached_tokens
