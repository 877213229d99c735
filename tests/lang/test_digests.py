"""What a checkpoint takes for a change to a program or an item, and what it does not."""

import datetime
import os
import re
import subprocess
import sys
import threading
from collections import OrderedDict
from decimal import Decimal
from pathlib import Path
from types import ModuleType
from typing import Annotated, NamedTuple, Optional

import numpy as np
import pytest
from short_programs import Pet

import radixlm as rl
from radixlm.bulk.digests import Digester, Opaque
from radixlm.bulk.fingerprint import Job
from radixlm.options import read_options

SCRIPT = """
import dataclasses, enum, functools, logging, re, threading
from random import choice
from typing import Literal
import jinja2
import pydantic
import radixlm as rl

PROMPT = "Say"
LABELS = {"yes", "no", "maybe"}
PATTERN = re.compile("a+")
UNUSED = 1
lock = threading.Lock()
log = logging.getLogger("job")
TEMPLATE = jinja2.Template("Dear {{ name }}")

class Size(enum.Enum):
    BIG = "big"

@dataclasses.dataclass
class Part:
    size: Size
    kind: Literal["nut"] = "nut"

class Order(pydantic.BaseModel):
    parts: list[Part]
    count: int = pydantic.Field(le=99)

class Note(pydantic.BaseModel):
    words: str

ENDING = rl.gen("end", stop="!", dtype=Note)

class Client:
    def __init__(self, greeting):
        self.lock = threading.Lock()
        self.greeting = greeting

    @property
    def loud(self):
        return self.greeting.upper()

client = Client("hello")

@functools.cache
def shorten(text: str, limit=10):
    return shorten(text[1:]) if len(text) > limit else text + PROMPT

def make_wrap(mark):
    return lambda text: mark + text

wrap = make_wrap("*")

@rl.function
def inner(s, tone):
    s += "inner" + tone

polite = inner.bind(tone="polite")

@rl.function
def program(s, text, suffix="?"):
    with lock:
        log.info(choice([1, 2]))  # a comment
    s += wrap(shorten(text)) + client.loud + prompts.SYSTEM + suffix
    s += rl.select("x", [label for label in sorted(LABELS) if PATTERN.match(label)])
    s += rl.gen("y", 32, dtype=Order) + ENDING
    polite.run(TEMPLATE.render(name=text))
"""


def fingerprint(script, system="Be brief.", compiled=False):
    prompts = ModuleType("prompts")
    prompts.SYSTEM = system
    names = {"__name__": "__main__", "prompts": prompts}
    exec(script, names)
    program = names["program"].compile() if compiled else names["program"]
    with rl.OpenAI("m", base_url="http://127.0.0.1:1") as backend:  # It is never called.
        options = read_options({"backend": backend})
        return Job(program._body.function, program._parameters, options).fingerprint()


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ('"y", 32', '"y", 33', ["the body"]),
        ('suffix="?"', 'suffix="!"', ["the body"]),
        ('"Say"', '"Tell"', ["shorten"]),
        ("limit=10", "limit=11", ["shorten"]),
        ('"maybe"', '"perhaps"', ["LABELS"]),
        ('"a+"', '"b+"', ["PATTERN"]),
        ('stop="!"', 'stop="?"', ["ENDING"]),
        ("words: str", "words: int", ["ENDING"]),
        ("Dear", "Hello", ["TEMPLATE"]),
        ("text: str", "text: bytes", ["shorten"]),
        ('"big"', '"large"', ["Order"]),
        ('Literal["nut"]', 'Literal["nut", "bolt"]', ["Order"]),
        ("le=99", "le=9", ["Order"]),
        ('"hello"', '"hi"', ["client"]),
        ("upper()", "lower()", ["client"]),
        ('"*"', '"#"', ["wrap"]),
        ('"inner"', '"outer"', ["polite"]),
        ('tone="polite"', 'tone="rude"', ["polite"]),
        ("UNUSED = 1", "UNUSED = 2", []),
        ("# a comment", "# another", []),
        ("import pydantic", "\n\nimport pydantic", []),
    ],
)
def test_an_edit_is_named(old, new, changed):
    assert SCRIPT.count(old) == 1
    assert fingerprint(SCRIPT.replace(old, new)).changes_from(fingerprint(SCRIPT)) == changed


def test_a_constant_in_another_module_counts():
    changes = fingerprint(SCRIPT, system="Be long.").changes_from(fingerprint(SCRIPT))
    assert changes == ["prompts.SYSTEM"]


def test_a_constant_is_not_kept_in_the_clear():
    assert "hunter2" not in repr(fingerprint(SCRIPT, system="hunter2"))


def test_a_compiled_program_counts_by_its_body():
    script = "import radixlm as rl\n@rl.function\ndef program(s, a):\n s += a + 'b' + rl.gen()"
    compiled = fingerprint(script, compiled=True)
    assert not compiled.changes_from(fingerprint(script))
    edited = fingerprint(script.replace("'b'", "'c'"), compiled=True)
    assert edited.changes_from(compiled) == ["the body"]


def test_another_process_agrees():
    ending = """
from radixlm.bulk.digests import Digester
print(Digester("", by_source=False).of(program, strict=False))
"""
    printed = set()
    for hash_seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-c", SCRIPT + ending]
        printed.add(subprocess.check_output(command, env=environment))
    assert len(printed) == 1


def make_values():
    ring = [1]
    ring.append(ring)
    return [
        *(None, 1, 1.0, True, "1", b"1", [1], (1,), {1}, [[1]], ["1"], ring, "\ud800"),
        *(["a", "b"], ["a, b"], {"a": 1, "b": 2}, {"b": 2, "a": 1}, {1: 1}, {"1": 1}),
        *(OrderedDict(a=1), OrderedDict(a=2), Decimal("1"), Decimal("1.0"), Path("a"), Path("b")),
        *(datetime.date(2020, 1, 1), datetime.date(2020, 1, 2), re.compile("a"), re.compile("b")),
        *(Pet("fox", True), Pet("dog", True), list[int], list[str], int | None),
        *(np.arange(2000), np.arange(2000) % 1999, np.int64(1), np.int64(2)),
        *(lambda: 1, lambda: 2),
    ]


def test_values_that_a_body_could_tell_apart_have_different_digests():
    def digests():
        digester = Digester("", by_source=False)
        return [digester.of(value, strict=True) for value in make_values()]

    assert len(set(digests())) == len(make_values())
    assert digests() == digests()


@pytest.mark.parametrize("value", [threading.Lock(), {"rows": iter([1])}])
def test_an_opaque_value_is_refused(value):
    with pytest.raises(Opaque):
        Digester("", by_source=False).of(value, strict=True)


class Row(NamedTuple):
    note: Annotated[str | None, "optional"]


def test_types_have_the_same_digests_under_every_python():
    digester = Digester("", by_source=False)
    older_spelling = Optional[int]  # noqa: UP045
    assert digester.of(older_spelling, strict=True) == digester.of(int | None, strict=True)
    assert digester.of(Row("a"), strict=True) == "83c8daa5ccadc4b698e24db82464070b"
