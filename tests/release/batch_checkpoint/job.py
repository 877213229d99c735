"""The job that wrote half_done.jsonl. That file holds digests of this code, so never edit it."""

import dataclasses
from typing import Literal

import radixlm as rl

PROMPT = "the fox:"
OPTIONS = {"temperature": 2, "stop": ["never"]}
ITEMS = [
    {"text": "a", "extra": {"numbers": [1, 2.5], "flags": (True, None)}},
    {"text": "é", "extra": {b"bytes"}},
    {"text": "é", "extra": {b"bytes"}},
    {"text": "last", "extra": None},
]


@dataclasses.dataclass
class Pet:
    kind: Literal["fox", "dog"]


def ask(text):
    return PROMPT + text


@rl.function
def describe(s, text, extra, ending):
    s += ask(text) + rl.gen("pet", dtype=Pet) + ending
    return text.upper()


program = describe.bind(ending="!")
