"""What a call hands on to the calls after it, so that they need not read the text before it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .text.splicing import Rendering
from .text.transcript import Transcript


class Settled(NamedTuple):
    """The size of a checkpoint, and of each earlier one that it goes on from."""

    characters: int
    id_bytes: int
    earlier: "Settled | None"


class Checkpoint(NamedTuple):
    """A beginning of a state's text, and the token ids that the model had for it."""

    text: str = ""
    ids: bytes = b""  # as the backend gave them
    settled: Settled | None = None

    def extended(self, text: str, new_ids: bytes, stop: Settled | None) -> "Checkpoint":
        """The checkpoint for a longer ``text``, whose ids go on with ``new_ids``.

        ``stop`` is a place on the way there, to which `within` may fall back.
        """
        ids = self.ids + new_ids
        return Checkpoint(text, ids, Settled(len(text), len(ids), stop or self.settled))

    def within(self, text: str) -> "Checkpoint":
        """This checkpoint, or else the latest before it that is a beginning of ``text``.

        A template may have rewritten what this one covers.
        """
        if text.startswith(self.text):
            return self
        settled = self.settled
        while settled and not text.startswith(self.text[: settled.characters]):
            settled = settled.earlier
        if settled is None:
            return Checkpoint()
        return Checkpoint(self.text[: settled.characters], self.ids[: settled.id_bytes], settled)


@dataclass(slots=True)
class Carry:
    """A call fills this in as it ends. An empty one is right for a state's first call.

    It is as long as a prompt, so only a state and the calls that have yet to end refer to one.
    """

    length: int = 0  # how many items the transcript accounts for
    transcript: Transcript = field(default_factory=Transcript)
    rendering: Rendering | None = None
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
