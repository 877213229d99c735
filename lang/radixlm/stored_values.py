"""Writes Python values as JSON data, and reads them back with their types.

A value that JSON lacks becomes an object with the key "$". A class is stored by its name, and is
found again only among the modules that the program has imported, so a file imports no code.
"""

import base64
import dataclasses
import enum
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import pydantic

from .ir import Json

TAG = "$"
COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
MAPPINGS: dict[str, Any] = {"dict": dict, "Counter": Counter, "OrderedDict": OrderedDict}
FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (dict, float, int, list, set, str)}
# The modules whose classes Pydantic writes as one string, and reads back.
SCALAR_MODULES = (
    *("datetime", "decimal", "fractions", "ipaddress", "pathlib", "pathlib._local", "uuid"),
    *("pydantic.networks", "pydantic_core._pydantic_core"),
)


def encode(value: Any) -> Any:
    """JSON data for a value, or a TypeError."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {TAG: "float", "value": str(value)}
    if kind is list:
        return [encode(each) for each in value]
    if kind is dict and all(type(key) is str and key != TAG for key in value):
        return {key: encode(each) for key, each in value.items()}
    if kind in MAPPINGS.values():
        pairs = [[encode(key), encode(each)] for key, each in value.items()]
        return {TAG: kind.__name__, "value": pairs}
    if kind is defaultdict and value.default_factory in FACTORIES.values():
        factory = value.default_factory.__name__
        return {TAG: "defaultdict", "factory": factory, "value": encode(dict(value))}
    if kind in COLLECTIONS.values():
        return {TAG: kind.__name__, "value": [encode(each) for each in value]}
    if kind is bytes:
        return {TAG: "bytes", "value": base64.b64encode(value).decode()}
    name = f"{kind.__module__}:{kind.__qualname__}"
    return {TAG: "object", "class": name, "value": encode(_data_of(value))}


def _data_of(value: Any) -> Any:
    """What an object is made of. Fields are kept as they are, so no validator runs twice."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, pydantic.BaseModel):
        return {"fields": dict(iter(value)), "given": sorted(value.model_fields_set)}
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    if _is_named_tuple(kind):
        return list(value)
    if kind.__module__ in SCALAR_MODULES:
        try:
            return pydantic.TypeAdapter(kind).dump_python(value, mode="json")
        except pydantic.PydanticUserError:
            pass
    raise TypeError(f"a {kind.__name__} cannot be written as JSON")


def decode(data: Any) -> Any:
    """The value that `encode` was given. A class that cannot be found is a LookupError."""
    return _decode(data, cache(_find_class))  # A search may go through every class.


def _decode(data: Any, find_class: Callable[[str], type]) -> Any:
    if isinstance(data, list):
        return [_decode(each, find_class) for each in data]
    if not isinstance(data, dict):
        return data
    if TAG not in data:
        return {key: _decode(each, find_class) for key, each in data.items()}

    value = _decode(data["value"], find_class)
    match data[TAG]:
        case "float":
            return float(value)
        case name if name in MAPPINGS:
            return MAPPINGS[name](dict(value))
        case "defaultdict":
            return defaultdict(FACTORIES[data["factory"]], value)
        case "bytes":
            return base64.b64decode(value)
        case "object":
            return _rebuild(find_class(data["class"]), value)
    return COLLECTIONS[data[TAG]](value)


def _rebuild(kind: Any, data: Any) -> Any:
    if issubclass(kind, enum.Enum):
        return kind(data)
    if issubclass(kind, pydantic.BaseModel):
        return _rebuild_model(kind, data["fields"], set(data["given"]))
    if dataclasses.is_dataclass(kind):
        _check_fields(kind, [field.name for field in dataclasses.fields(kind)], data)
        instance = object.__new__(kind)  # type: ignore[arg-type]
        for name, value in data.items():
            object.__setattr__(instance, name, value)  # It may be frozen.
        return instance
    if _is_named_tuple(kind):
        _check_fields(kind, range(len(kind._fields)), range(len(data)))
        return kind(*data)
    if kind.__module__ in SCALAR_MODULES:
        return pydantic.TypeAdapter(kind).validate_python(data)
    raise LookupError(f"{kind.__qualname__} is not a class whose values are saved")


def _rebuild_model(kind: type[pydantic.BaseModel], fields: Json, given: set[str]) -> Any:
    required = [name for name, field in kind.model_fields.items() if field.is_required()]
    _check_fields(kind, required, fields)
    if issubclass(kind, pydantic.RootModel):
        return kind.model_construct(fields["root"])
    return kind.model_construct(given, **fields)


def _check_fields(kind: Any, needed: Any, saved: Any) -> None:
    for name in needed:
        if name not in saved:
            raise LookupError(f"{kind.__qualname__} has gained the field {name} since it was saved")


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _find_class(name: str) -> type:
    module, _, qualified_name = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified_name.split("."):
        found = vars(found).get(part) if hasattr(found, "__dict__") else None
    if isinstance(found, type):
        return found

    # A class that a function made has no path. Take the latest of its name.
    for kind in reversed(list(_all_classes())):
        if kind.__qualname__ == qualified_name and kind.__module__ == module:
            return kind
    raise LookupError(f"The class {name} is not defined. Import it before the state is opened.")


def _all_classes() -> Iterator[type]:
    seen: set[int] = set()
    waiting: deque[type] = deque([object])
    while waiting:
        subclasses: list[type] = type.__subclasses__(waiting.popleft())
        for kind in subclasses:
            if id(kind) not in seen:
                seen.add(id(kind))
                waiting.append(kind)
                yield kind
