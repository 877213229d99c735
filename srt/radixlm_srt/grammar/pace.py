"""Tells when a grammar takes too much of the core's loop, and must be followed elsewhere."""

import time

# What a token may cost without counting against its grammar. An ordinary one takes a tenth.
MASK_SECONDS = 0.005
FOLLOW_SECONDS = 0.0003
MOST_DEBT_SECONDS = 0.06
# Two delays are needed, since one may be the machine's or the garbage collector's.
LARGEST_CHARGE_SECONDS = 0.04
SLOW_FOR_SECONDS = 30  # Then new requests try the grammar on the loop again.


class TooSlowError(Exception):
    """Work on the core's loop was given up."""


class Pace:
    """One grammar's debt: the time that its tokens took over their allowance, less that under."""

    def __init__(self) -> None:
        self.slow = False  # It is never set back.
        self._debt = 0.0
        self._slow_since = 0.0

    @property
    def lapsed(self) -> bool:
        """Whether the grammar was found slow so long ago that it deserves another try."""
        return self.slow and time.monotonic() > self._slow_since + SLOW_FOR_SECONDS

    def charge(self, excess_seconds: float) -> None:
        """Add to the debt, or pay some of it off with a negative amount."""
        self._debt = max(self._debt + min(excess_seconds, LARGEST_CHARGE_SECONDS), 0.0)
        if self._debt > MOST_DEBT_SECONDS and not self.slow:
            self.slow = True
            self._slow_since = time.monotonic()
