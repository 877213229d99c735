"""How a request samples and when it stops. Every entry point builds this one type."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from .errors import RequestError

MAX_CHOICES = 1024
MAX_TOP_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 1024  # in logit_bias, and in stop_token_ids
MAX_SALT_LENGTH = 1024

CONSTRAINTS = ("json_schema", "regex", "choices", "grammar", "output_type")

_INT32 = 2**31 - 1
RANGES = (
    ("max_tokens", Integral, 0, _INT32),
    ("min_tokens", Integral, 0, _INT32),
    ("n", Integral, 1, MAX_CHOICES),
    ("temperature", Real, 0, 100),
    ("top_k", Integral, -1, _INT32),
    ("top_p", Real, 0, 1),
    ("min_p", Real, 0, 1),
    ("repetition_penalty", Real, 0.01, 100),
    ("frequency_penalty", Real, -2, 2),
    ("presence_penalty", Real, -2, 2),
    ("seed", Integral, -(2**63), 2**64 - 1),
    ("logprobs", Integral, 0, MAX_TOP_LOGPROBS),
    ("prompt_logprobs", Integral, 0, MAX_TOP_LOGPROBS),
    ("prompt_logprobs_start", Integral, 0, _INT32),
    ("priority", Integral, -_INT32, _INT32),
)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """None always means the default. docs/engine.md describes each field."""

    max_tokens: int | None = None  # default: until the context is full
    min_tokens: int = 0
    n: int = 1
    # These five default to the model's generation_config.json.
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    include_stop: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    prompt_logprobs_start: int = 0
    cache_salt: str = ""
    priority: int = 0
    # At most one of these five constrains the output. docs/structured-output.md describes them.
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None
    output_type: Any = None
    whitespace_pattern: str | None = None
    close_within_budget: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is None:
                self._set(name, getattr(SamplingParams, name))
        for name, kind, low, high in RANGES:
            if (value := getattr(self, name)) is not None:
                self._set(name, _number(name, value, kind, low, high))
        for name in ("include_stop", "ignore_eos", "skip_special_tokens", "close_within_budget"):
            if not isinstance(getattr(self, name), bool):
                raise RequestError(f"{name} must be true or false, not {getattr(self, name)!r:.40}", name)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens ({self.min_tokens}) is over max_tokens ({self.max_tokens})", "min_tokens")
        self._set("cache_salt", check_text(self.cache_salt, "cache_salt"))
        if len(self.cache_salt) > MAX_SALT_LENGTH:
            raise RequestError(f"cache_salt is longer than {MAX_SALT_LENGTH} characters", "cache_salt")
        self._freeze_collections()
        self._check_constraints()

    def _check_constraints(self) -> None:
        if len(given := [name for name in CONSTRAINTS if getattr(self, name) is not None]) > 1:
            raise RequestError(f"{given[0]} and {given[1]} cannot both be given", given[1])
        for name in ("regex", "grammar", "whitespace_pattern"):
            if getattr(self, name) is not None:
                check_text(getattr(self, name), name)
        if self.choices is not None:
            if isinstance(self.choices, str) or not isinstance(self.choices, Sequence) or not self.choices:
                raise RequestError("choices must be a list of at least one string", "choices")
            self._set("choices", tuple(check_text(choice, "choices") for choice in self.choices))

    @property
    def _constraint(self) -> str | None:
        """The name of the field that constrains the output."""
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    def _freeze_collections(self) -> None:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        _check_collection("stop", stops, Sequence, MAX_STOPS)
        if not all(0 < len(check_text(stop, "stop")) <= MAX_STOP_LENGTH for stop in stops):
            raise RequestError(f"each stop string must have 1 to {MAX_STOP_LENGTH} characters", "stop")
        self._set("stop", tuple(stops))
        _check_collection("stop_token_ids", self.stop_token_ids, Sequence, MAX_LISTED_TOKENS)
        self._set("stop_token_ids", tuple(_token_id("stop_token_ids", token) for token in self.stop_token_ids))
        if self.logit_bias is not None:
            _check_collection("logit_bias", self.logit_bias, Mapping, MAX_LISTED_TOKENS)
            biases = self.logit_bias.items()
            self._set(
                "logit_bias", {_token_id("logit_bias", t): _number("logit_bias", b, Real, -100, 100) for t, b in biases}
            )

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


def check_text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{name} must be a string, not {type(value).__name__}", name)
    try:
        return value.encode().decode()  # A plain str, even from a subclass such as numpy's.
    except UnicodeEncodeError as error:
        raise RequestError(f"{name} is not valid Unicode: a lone surrogate at {error.start}", name) from None


def _number(name: str, value: object, kind: type, low: float, high: float) -> float:
    # NaN fails the comparison too.
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
        noun = "an integer" if kind is Integral else "a number"
        raise RequestError(f"{name} must be {noun} from {low} to {high}, not {value!r:.40}", name)
    return int(value) if kind is Integral else float(value)  # type: ignore[call-overload,arg-type]


def _token_id(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise RequestError(f"{name} holds {value!r:.40}, which is not a token id", name)
    return int(value)


def _check_collection(name: str, value: object, kind: type, most: int) -> None:
    if not isinstance(value, kind) or len(value) > most:  # type: ignore[arg-type]
        noun = "mapping" if kind is Mapping else "list"
        raise RequestError(f"{name} must be a {noun} of at most {most} entries", name)
