"""Shows on a terminal how far a call of many prompts has come."""

import sys

from ..common.outputs import Output
from .mailbox import Mailbox

QUIET_SECONDS = 1  # A call that ends sooner shows nothing.


def wait_with_progress(mailbox: Mailbox) -> list[Output]:
    """Wait for a call's end, under a bar if it has several choices and stderr is a terminal."""
    choices = mailbox.choices
    if len(choices) < 2 or sys.stderr is None or not sys.stderr.isatty():
        return mailbox.get(whole=True)

    from tqdm import tqdm

    # With miniters=0 it is redrawn even when no output has ended. Outputs end in bursts, so the
    # rate is that of the whole call.
    bar = tqdm(
        desc="Generating",
        total=len(choices),
        unit=" outputs",
        delay=QUIET_SECONDS,
        miniters=0,
        smoothing=0,
        leave=False,
    )

    def redraw() -> None:
        tokens = sum(choice.token_count for choice in choices)
        ended = sum(choice.finish_reason is not None for choice in choices)
        bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
        bar.update(ended - bar.n)

    with bar:
        return mailbox.get(whole=True, on_tick=redraw)
