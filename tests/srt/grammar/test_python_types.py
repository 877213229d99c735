"""Every type that Pydantic knows always parses or is refused by name, as the docs' table says."""

import collections
import dataclasses
import datetime as dt
import enum
import ipaddress
import itertools
import json
import os
import pathlib
import random
import re
import typing
import uuid
import zoneinfo
from collections import abc
from decimal import Decimal
from fractions import Fraction
from importlib.util import find_spec
from typing import Annotated, Any, Literal, NotRequired

import pydantic
import pydantic.networks
import pydantic.types
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, ConfigDict, Field
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypeAliasType, TypedDict

from radixlm_srt import RequestError, SamplingParams
from radixlm_srt.grammar.python_types import from_type
from radixlm_srt.grammar.python_types.ranges import number_bound
from radixlm_srt.grammar.subgrammars import make_subgrammar

DOCS = pathlib.Path(__file__).parents[3] / "docs/structured-output.md"
BYTES = LLTokenizer("byte")
WALKS = int(os.environ.get("RADIXLM_TEST_WALKS", 12))
CLOSERS = b'"]},'
NOON = dt.datetime(2024, 2, 29, 12, 30, 15, 250_000)
INDIA = dt.timezone(dt.timedelta(hours=5, minutes=30))


class Color(enum.Enum):
    RED = "red"
    GREEN = "green"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 20


class Corner(enum.Enum):
    ORIGIN = (0, 0)


class Span(typing.NamedTuple):
    start: int
    price: Decimal = Decimal(1)


class Movie(TypedDict):
    title: str
    year: NotRequired[int]


@dataclasses.dataclass
class Point:
    x: float
    y: float = float("inf")


class Cat(BaseModel, frozen=True):
    kind: Literal["cat"] = "cat"
    weight: Decimal = Field(gt=0, decimal_places=1)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Dog | None" = None


class Invoice(BaseModel):
    id: pydantic.UUID4
    total: Decimal
    tax: Decimal = Field(Decimal(0), ge=0, max_digits=5, decimal_places=2)
    colors: set[Color]
    sizes: frozenset[int]
    shares: dict[Color, float]
    file: pathlib.Path
    data: bytes
    secret: pydantic.SecretStr
    note: str | None = None


def held(kind, **limits):
    return Annotated[kind, Field(**limits)]


def as_field(kind, **config):
    return pydantic.create_model("Holder", __config__=ConfigDict(**config), value=(kind, ...))


def checked(kind):
    """Behind a validator, Pydantic checks limits in another way."""
    return Annotated[kind, pydantic.AfterValidator(lambda value: value)]


# A type for each name in the docs' table, but those that are Pydantic's own.
STANDARD = {
    **{kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, Decimal, Fraction)},
    **{kind.__name__: kind for kind in (dt.date, dt.time, dt.datetime, dt.timedelta)},
    **{
        f"IPv{version}{part}": getattr(ipaddress, f"IPv{version}{part}")
        for version in (4, 6)
        for part in ("Address", "Interface", "Network")
    },
    "None": type(None),
    "Any": Any,
    "Hashable": abc.Hashable,
    "Enum": Color,
    "IntEnum": Level,
    "Literal": Literal["a", 1, None],
    "list": list[int],
    "tuple": tuple[int, str],
    "NamedTuple": Span,
    "deque": collections.deque[int],
    "Sequence": abc.Sequence[str],
    "Iterable": abc.Iterable[int],
    "set": set,
    "frozenset": frozenset[int],
    "dict": dict,
    "Mapping": abc.Mapping[int, bool],
    "defaultdict": collections.defaultdict[str, int],
    "OrderedDict": collections.OrderedDict[Color, int],
    "Counter": collections.Counter[int],
    "TypedDict": Movie,
    "UUID": uuid.UUID,
    "Path": pathlib.Path,
    "PurePath": pathlib.PurePath,
    "PathLike": os.PathLike[bytes],
    "Pattern": re.Pattern,
    "ZoneInfo": zoneinfo.ZoneInfo,
    "Callable": abc.Callable[[], int],
    "type": type[int],
    "Secret": pydantic.Secret[dt.date],
}
# What pydantic.types and pydantic.networks export beside types and the functions that make some
ANNOTATIONS = {
    *("Strict", "AllowInfNan", "StringConstraints", "UrlConstraints", "FailFast", "OnErrorOmit"),
    *("EncoderProtocol", "EncodedBytes", "EncodedStr", "Base64Encoder"),
    *("GetPydanticSchema", "Tag", "Discriminator"),
}
PYDANTICS = {
    name: getattr(module, name)
    for module in (pydantic.types, pydantic.networks)
    for name in module.__all__
    if name[0].isupper() and name not in ANNOTATIONS
}
NAMED = PYDANTICS | STANDARD

COMBINED = [
    Invoice,
    Point,
    held(Cat | Dog, discriminator="kind"),
    held(Decimal, max_digits=4),
    held(Decimal, decimal_places=0),
    held(Decimal, max_digits=2, decimal_places=2),
    held(Decimal, gt=Decimal("-12.05"), le=100, decimal_places=3),
    held(Decimal | None, ge=0.1, lt=0.25),
    held(Decimal, multiple_of=Decimal("0.05")),
    held(Decimal, multiple_of=Decimal("0.25"), gt=1, lt=30, max_digits=3, decimal_places=1),
    held(checked(Decimal), gt=0, max_digits=3),
    held(TypeAliasType("Money", Decimal), lt=0),
    held(Fraction, gt=0.25, lt=1),
    held(float, gt=0, lt=1),
    held(float, gt=-2.5, lt=100),
    held(float, multiple_of=0.1),
    held(float, multiple_of=0.5, gt=0, lt=2),
    held(float, multiple_of=0.75),
    held(int, multiple_of=7, gt=3),
    held(int | float, gt=0),
    held(dt.date, gt=dt.date(2023, 12, 31), le=dt.date(2024, 3, 1)),
    held(dt.datetime, gt=NOON, lt=NOON + dt.timedelta(seconds=2)),
    held(dt.datetime, ge=NOON.replace(tzinfo=INDIA), lt=NOON.replace(hour=8, tzinfo=dt.UTC)),
    held(pydantic.AwareDatetime, lt=NOON),
    held(dt.time, ge=dt.time(9), lt=dt.time(17, 30)),
    held(dt.timedelta, gt=dt.timedelta(seconds=-1.5), le=dt.timedelta(hours=2)),
    held(dt.timedelta, ge=dt.timedelta(days=30)),
    held(bytes, min_length=2, max_length=3),
    held(pydantic.SecretStr, min_length=2, max_length=3),
    held(pydantic.SecretBytes, max_length=3),
    held(pydantic.HttpUrl, max_length=20),
    held(pydantic.RedisDsn, max_length=25),
    held(pydantic.ByteSize, gt=3, lt=1000),
    held(abc.Sequence[bool], min_length=2),
    held(checked(str), pattern="^a+$"),
    held(str, pattern=r"^\W\D$"),
    pydantic.constr(strip_whitespace=True, min_length=2, max_length=3),
    as_field(held(str, min_length=1, max_length=1), str_strip_whitespace=True),
    as_field(bytes, val_json_bytes="base64"),
    as_field(bytes, val_json_bytes="hex"),
    as_field(float, allow_inf_nan=False),
    as_field(tuple[Decimal, dt.timedelta, Fraction, dict[int, complex], Level], strict=True),
    pydantic.FilePath | int,
    set[Cat],
    set[tuple[Any, ...]],
    dict[Level, int],
    dict[bool, int],
    dict[held(int, gt=-3, le=250), int],
    dict[pydantic.PositiveFloat, int],
    dict[Decimal, int],
    dict[dt.date, int],
    dict[pydantic.UUID4, int],
    dict[Literal["a", "b"] | int, int],
    dict[held(str, pattern="^a+$"), int],
]


def matcher_and_parser(kind):
    field, value, parse = from_type(kind)
    grammar = json.dumps({"grammars": [make_subgrammar(field, value, None)]})
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher, parse


def walk(matcher, rng):
    """A random text of a grammar. Each walk has its own habits, so some reach the extremes."""
    patience = rng.choice([3, 20, 120])
    favourites = rng.choice([b"", b"9", b"0", b"0.", b" ", b"e9", b"\\u", b"-.:/@", b"\xc3\xa9"])
    text = bytearray()
    while not matcher.is_stopped():
        tired = len(text) > patience
        if tired and matcher.is_accepting():
            break
        mask = matcher.compute_logit_bias()
        allowed = [byte for byte in range(255) if mask[byte]]
        liked = [byte for byte in (CLOSERS if tired else favourites) if mask[byte]]
        if not allowed:
            break
        if liked and rng.random() < 0.9:
            allowed = liked[:1] if tired else liked
        text.append(rng.choice(allowed))
        matcher.consume_token(text[-1])
    assert matcher.is_accepting(), (text, matcher.get_error())
    return text.decode()


def assert_always_parses(kind):
    matcher, parse = matcher_and_parser(kind)
    rng = random.Random(0)
    for _ in range(WALKS):
        value = parse(walk(matcher.deep_copy(), rng))
        if isinstance(value, abc.Iterator):  # It is validated as it is read.
            list(value)


def accepts(matcher, document):
    trial = matcher.deep_copy()
    return trial.consume_tokens(list(json.dumps(document).encode())) and trial.is_accepting()


def documented():
    """For each name in the first column of the docs' table, whether its row says it is refused."""
    section = DOCS.read_text().partition("## Python types")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \| (.*) \|$", section, re.MULTILINE)
    return {
        name: written.startswith("Refused")
        for names, written in rows
        for name in re.findall("`(.*?)`", names)
    }


def test_the_table_lists_every_type():
    assert NAMED.keys() <= documented().keys()


@pytest.mark.parametrize("name", documented())
def test_each_type_is_treated_as_the_table_says(name):
    if name not in NAMED:
        assert re.fullmatch(r"UUID[678]|SocketPath|\w+Dsn", name)
        pytest.skip("this Pydantic is older than the type")
    if "Email" in name and not find_spec("email_validator"):
        pytest.skip("needs email-validator")
    for kind in (NAMED[name], as_field(NAMED[name])):
        if documented()[name]:
            with pytest.raises(RequestError, match=f"is refused: .*{name}"):
                from_type(kind)
        else:
            assert_always_parses(kind)


@pytest.mark.parametrize("kind", COMBINED, ids=lambda kind: re.sub(r"\w+\.", "", str(kind))[:30])
def test_limits_and_combinations_always_parse(kind):
    assert_always_parses(kind)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (re.Pattern[bytes], "Pattern"),
        (held(ipaddress.IPv4Address, gt=9), "gt"),
        (set[list[int]], "cannot hold a list"),
        (frozenset[Dog], "cannot hold a Dog"),
        (held(set[Decimal], min_length=2), "min_length"),
        (dict[tuple[int, int], int], "key from JSON as this tuple"),
        (dict[Cat, int], "key from JSON as this model"),
        (list[Corner], "as this Corner"),
        (list[Literal[b"a"]], "as this Literal"),
        (held(pydantic.Base64Bytes, max_length=3), "base64"),
        (held(pydantic.AnyUrl, min_length=30), "min_length"),
        (held(dt.time, gt=dt.time(9, tzinfo=INDIA)), "zone"),
        (as_field(held(int, validation_alias=pydantic.AliasPath("a", 0))), "AliasPath"),
        (pydantic.FilePath | pydantic.DirectoryPath, "FilePath"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_might_not_parse_is_refused_by_name(kind, cause):
    with pytest.raises(RequestError, match=f"is refused: .*{cause}") as refusal:
        from_type(kind)
    assert refusal.value.param == "output_type"


@pytest.mark.parametrize(
    ("kind", "documents"),
    [
        (Decimal, ["923.37", "-0.5", "12345678901234567890.123456789"]),
        (held(Decimal, max_digits=5, decimal_places=2, gt=0), ["999.99", "0.01", "7", "7.50"]),
        (held(Decimal, multiple_of=Decimal("0.05")), [19.95, 3]),
        (held(float, gt=0, lt=1), [0.001, 0.5, 0.9, 0.999999]),
        (held(float, gt=-2.5, le=99.99), [-2.4, -2.49, 0, 99.9, 99.99]),
        (pydantic.FiniteFloat, [-1.5, 0, 123456789.25]),
        (held(dt.date, ge=dt.date(2024, 2, 29)), ["2024-02-29", "2024-10-01", "2100-01-01"]),
        (held(dt.time, ge=dt.time(9), le=dt.time(17)), ["09:00:00", "17:00:00"]),
        (pydantic.PastDatetime, ["1969-07-20T20:17:40Z"]),
        (dt.timedelta, ["P3DT4H", "PT90M", "PT1H30S", "P2W", "-PT0.5S"]),
        (pydantic.HttpUrl, ["https://en.wikipedia.org/wiki/C_(language)?a=1#b", "http://[::1]:80"]),
        (pydantic.AnyUrl, ["s3://bucket/key", "ftp://a.b", "mailto:a@b.org", "file:///etc"]),
        (pydantic.PostgresDsn, ["postgresql+asyncpg://me:pw@a:5432,10.0.0.1/db"]),
        (pydantic.Base64Str, ["SGVsbG8sIHdvcmxkIQ=="]),
        (dict[int, bool], [{"-4": True, "10": False}]),
        (Movie, [{"title": "Up"}, {"title": "Up", "year": 2009}]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_ordinary_values_can_be_written(kind, documents):
    matcher, _ = matcher_and_parser(kind)
    assert [document for document in documents if not accepts(matcher, document)] == []


def test_the_patterns_for_a_bound_admit_exactly_the_numbers_within_it():
    magnitudes = ["0", "0.0", "0.05", "0.5", "0.50", "1", "1.001", "9.9", "10", "10.5", "99", "105"]
    texts = magnitudes + [f"-{text}" for text in magnitudes if Decimal(text)]
    for name, bound in itertools.product(("gt", "ge", "lt", "le"), map(Decimal, texts)):
        patterns = number_bound(name, bound)
        for text in texts:
            admitted = all(re.fullmatch(pattern, text) for pattern in patterns)
            assert admitted == getattr(Decimal(text), f"__{name}__")(bound), (text, name, bound)


def test_a_field_with_a_default_is_asked_for():
    schema = from_type(Invoice).value
    assert schema["required"] == list(Invoice.model_fields)
    assert schema["properties"]["colors"]["uniqueItems"]
    assert from_type(Point).value["required"] == ["x", "y"]
    skipping = pydantic.create_model("Skipping", asked=(int, 1), left=(SkipJsonSchema[int], 2))
    assert from_type(skipping).value["required"] == ["asked"]


class Node(pydantic.BaseModel):
    size: int = 1
    child: "Node" = None
    pair: tuple[int, "Node"] = None
    others: list["Node"] = []


def test_a_default_is_not_asked_for_if_the_document_could_then_not_end():
    matcher, _ = matcher_and_parser(Node)
    leaf = {"size": 1, "others": []}
    assert accepts(matcher, leaf)
    assert accepts(matcher, {"size": 2, "child": leaf, "others": [leaf]})
    assert not accepts(matcher, {"size": 1})


def test_a_field_of_a_refused_type_keeps_its_default_or_is_null():
    fields = {"kept": (pydantic.Json, 1), "null": (pydantic.FilePath | None, ...)}
    matcher, parse = matcher_and_parser(pydantic.create_model("Job", **fields))
    assert dict(parse(walk(matcher, random.Random(0)))) == {"kept": 1, "null": None}


def test_a_schema_that_the_caller_gives_is_kept():
    price = {"type": "number", "minimum": 1}
    assert from_type(Annotated[Decimal, pydantic.WithJsonSchema(price)]).value == price


def test_a_random_model_writes_invoices(tiny_engine):
    params = SamplingParams(
        output_type=Invoice, max_tokens=400, close_within_budget=True, n=4, seed=0
    )
    for output in tiny_engine.generate("a", params):
        assert output.parsed.model_fields_set == Invoice.model_fields.keys()
