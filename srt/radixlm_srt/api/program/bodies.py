"""The bodies of the language's calls."""

from typing import Any

from ..body import Body
from ..sglang.params import NO_PROMPT_LOGPROBS

MAX_LEASE_LENGTH = 64


class ProgramBody(Body, kw_only=True):
    """A program's text so far, and how the runtime should treat it."""

    ids: bytes = b""  # the settled ids: native int32, in base64 over HTTP
    text: str = ""  # what follows them
    images: list[str] = []  # the references of those in both, in order
    chat: bool = False  # A chat template wrote the text, BOS included.
    fork_bytes: int = 0  # at the text's end, which the program's other forks will not have
    lease: str = ""
    lora: str | None = None
    cache_salt: str = ""
    priority: int = 0

    INERT = ("program",)  # which keeps a program's calls on one replica


class GenBody(ProgramBody, kw_only=True):
    """A call to continue the text. Most of its fields are as in SGLang's /generate."""

    sampling_params: dict[str, Any] = {}
    heal: bool = True
    leading_space: bool = False  # The model may write one before the constrained text.
    # With these, even none, the call writes a whole reply, which may think first and call them.
    tools: list[dict[str, Any]] | None = None
    must_call: bool = False
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: int = NO_PROMPT_LOGPROBS
    top_logprobs_num: int = 0
    return_text_in_logprobs: bool = False
    return_token_ids: bool = False  # the unsettled ones too, and which of the output's were drawn


class SelectBody(ProgramBody, kw_only=True):
    """A call to score each of the choices after the text."""

    choices: list[str]
    unconditional: bool = False  # Also score each with no text before it.


class ImageBody(Body, kw_only=True):
    file: bytes
    cache_salt: str = ""


class ModelBody(Body, kw_only=True):
    lora: str | None = None


class ReleaseBody(Body, kw_only=True):
    leases: list[str]
