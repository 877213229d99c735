"""Reads how much a chat should think, under any of the names that clients have for it."""

from typing import NamedTuple

from ..sampling import shared_values
from .bodies import NO_LIMIT, ChatBody, Reasoning, ThinkingOptions


class Thinking(NamedTuple):
    """None leaves each to the model."""

    enabled: bool | None
    effort: str | None
    budget: int | None = None
    budget_field: str = "thinking_budget"  # as the client named it


def read_thinking(body: ChatBody) -> Thinking:
    """Of several names for one thing, ours or OpenAI's wins."""
    reasoning = body.reasoning or Reasoning()
    options = body.thinking or ThinkingOptions()
    effort = body.reasoning_effort or reasoning.effort

    switches = (body.enable_thinking, reasoning.enabled, options.enabled)
    enabled = next((switch for switch in switches if switch is not None), None)

    budgets = {
        "thinking_budget": shared_values(body)["thinking_budget"],
        "thinking_token_budget": body.thinking_token_budget,
        "reasoning.max_tokens": reasoning.max_tokens,
        "thinking.budget_tokens": options.budget_tokens,
    }
    for field, budget in budgets.items():
        if budget not in (None, NO_LIMIT):
            return Thinking(enabled, effort, budget, field)
    return Thinking(enabled, effort)
