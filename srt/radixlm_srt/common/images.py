"""What the frontend and the core tell each other about images."""

import re

import msgspec

# The types of model that take images. models/bridge/sights.py has a class for each.
SEEING_TYPES = ("idefics3", "smolvlm", "gemma3", "gemma4", "qwen3_5", "qwen3_5_moe")
# Checkpoints and transformers' releases differ in these levels of a tensor's name.
OPTIONAL_LEVELS = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.")


def name_in_tower(stored_name: str, parts: tuple[str, ...]) -> str | None:
    """A tensor's name without those levels, or None if it is not in one of a tower's ``parts``."""
    name = OPTIONAL_LEVELS.sub("", stored_name)
    return name if name.partition(".")[0] in parts else None


class Sight(msgspec.Struct, frozen=True):
    """How a loaded model takes images."""

    placeholder: int  # the token that a chat template writes for an image
    token: int  # the token at each position that an image fills
    processing: str  # the processor's settings, which are part of each image's digest
    parts: tuple[str, ...]  # the model's modules that make its tower


class Layout(msgspec.Struct, frozen=True):
    """What an image of some size becomes in a prompt."""

    text: list[int | str]  # tokens and text, which take the placeholder's place
    tokens: int  # how many positions it fills
    columns: int = 0  # Where positions have three axes: how many of them make one row.
    both_ways: bool = False  # whether its positions see the later ones of their run


class PlacedImage(msgspec.Struct, frozen=True, array_like=True):
    """An image in a job's prompt. ``columns`` and ``both_ways`` are its layout's."""

    digest: bytes  # SHA-256, of the file, the processing and the cache salt
    runs: tuple[tuple[int, int], ...]  # the start and the end of each run of its positions
    columns: int = 0
    both_ways: bool = False
    file: bytes = b""  # A `Submit` carries each file once, apart from its jobs.

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def end(self) -> int:
        return self.runs[-1][1]

    @property
    def tokens(self) -> int:
        return sum(end - start for start, end in self.runs)
