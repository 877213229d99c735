"""The radixlm runtime, in this process or behind a URL. Both take the same calls."""

import asyncio
import base64
import math
import time
from collections.abc import Coroutine
from functools import partial
from typing import Any

from .. import bridge
from ..bridge import OnEvent
from ..carry import Checkpoint, Settled
from ..errors import BackendError
from ..images import cut_at_pictures
from ..ir import Json, Picture, Result, TokenIds
from ..primitives import ROUTING, SAMPLING_OPTIONS
from ..text.template import Template
from .base import Backend, CallInput, OnText, Post
from .http import HttpClient
from .leases import Leases
from .uploads import Uploads

NATIVE_NAMES = {
    name: option.native_name for name, option in SAMPLING_OPTIONS.items() if option.native_name
}
OUTER_FIELDS = tuple(name for name, option in SAMPLING_OPTIONS.items() if option.native_outer)
# For which a fetched template is trusted: less than a server takes to restart with another model.
TEMPLATE_SECONDS = 2


class NativeBackend(Backend):
    """Makes the calls of radixlm_srt/api/program/. A subclass says how, by calling `_attach`."""

    _adapter: str | None = None

    def _attach(self, post: Post, post_release: Post) -> None:
        self._post: Post = Uploads(post).post
        self._leases = Leases(partial(_send_release, post_release), self._loop)
        self._template_lock = asyncio.Lock()
        self._template_fetched_at = -math.inf
        self._template_file: Json | None = None

    async def _template(self, variables: Json | None) -> Template:
        async with self._template_lock:
            if time.monotonic() > self._template_fetched_at + TEMPLATE_SECONDS:
                await self._fetch_template()
        return self._model_template.with_variables(variables)

    async def _fetch_template(self) -> None:
        file = await self._ask("template", {})
        if file != self._template_file:
            self._model_template = bridge.ModelTemplate(**file)
            self._template_file = file
        self._template_fetched_at = time.monotonic()

    async def _model(self) -> Json:
        return await self._ask("model", {"lora": self._adapter})

    async def _generate(self, source: CallInput, options: Json, on_text: OnText | None) -> Result:
        fields = self._common_fields(source, options, OUTER_FIELDS)
        fields["sampling_params"] = {
            NATIVE_NAMES.get(name, name): value
            for name, value in options.items()
            if name not in OUTER_FIELDS
        }
        fields["stream"] = on_text is not None
        reader = None
        if source.reply and source.template:
            tools = source.transcript.tools
            fields["tools"] = tools
            reply = source.reply
            fields["must_call"] = reply.must_call
            reader = bridge.ReplyReader(
                source.template, source.marked_text, tools, reply.must_call, reply.is_constrained
            )
        texts: list[str] = []
        latest: Json = {}

        def on_event(event: Json) -> None:
            latest.update(event)
            text = event["text"]
            texts.append(text)
            if reader:
                text = reader.push(text, final="ids" in event)
            if on_text:
                on_text(text, event["meta_info"])

        await (source.post or self._post)("gen", fields, on_event)
        if "ids" not in latest:  # Only the last event has them.
            raise BackendError("The server's reply ended before its text did")
        result = _result(source, "".join(texts), latest)
        if reader:
            result.set_reply(reader.answer, reader.thought, reader.tool_calls)
        return result

    async def _score(
        self, source: CallInput, choices: tuple[str, ...], unconditional: bool, options: Json
    ) -> Result:
        fields = self._common_fields(source, options, ROUTING)
        fields["choices"] = [_marked_choice(source, choice) for choice in choices]
        fields["unconditional"] = unconditional
        reply = await self._ask("select", fields, source.post)
        return _result(source, text="", reply=reply)

    def _release(self, lease: str) -> None:
        self._leases.release(lease)

    def flush_cache(self) -> None:
        self._run_on_loop(partial(self._post, "flush_cache", {}, _ignore_reply))

    def with_lora(self, name: str) -> "NativeBackend":
        """A backend for one of this one's adapters. It lasts until this one is closed."""
        if not isinstance(name, str):
            raise TypeError(f"with_lora takes an adapter's name, not {name!r:.100}")
        return Adapted(self, name)

    def _common_fields(self, source: CallInput, options: Json, passed_on: tuple[str, ...]) -> Json:
        """The fields that gen and select share, with the options that ``passed_on`` names."""
        if source.lease:
            self._leases.hold(source.lease)
        fields = {name: options[name] for name in passed_on if name in options}
        fields["ids"] = source.checkpoint.ids
        fields["text"] = _marked_new_text(source)
        if source.transcript.pictures:
            pieces = cut_at_pictures(source.text, source.transcript.pictures)
            fields["images"] = [piece for piece in pieces if isinstance(piece, Picture)]
        if source.fork_bytes:
            fields["fork_bytes"] = source.fork_bytes
        fields["chat"] = source.transcript.has_messages
        fields["program"] = source.program
        fields["lease"] = source.lease
        if self._adapter is not None:
            fields["lora"] = self._adapter
        return fields

    async def _ask(self, name: str, fields: Json, post: Post | None = None) -> Json:
        """Make a call whose reply is not streamed."""
        replies: list[Json] = []
        await (post or self._post)(name, fields, replies.append)
        return replies[0]


def _marked_new_text(source: CallInput) -> str:
    """The text after the checkpoint, as the runtime takes it."""
    settled = len(source.checkpoint.text)
    if source.template is None:
        return bridge.as_marked(source.text[settled:])
    return bridge.marked_after(source.marked_text, settled)


def _marked_choice(source: CallInput, choice: str) -> str:
    role = source.transcript.open_role
    if source.template and role:
        return source.template.marks.content(choice, role)
    return bridge.as_marked(choice)


def _result(source: CallInput, text: str, reply: Json) -> Result:
    """Read a call's last reply."""
    return Result(
        text=text,
        meta=reply["meta_info"],
        checkpoint=_checkpoint(source, text, reply),
        computed=reply["computed"],
        forced=reply.get("forced", ()),
        token_ids=_token_ids(source, reply),
    )


def _checkpoint(source: CallInput, text: str, reply: Json) -> Checkpoint:
    """With the reply's new ids, only ``unsettled`` characters have none."""
    checkpoint = source.checkpoint
    stop = None
    if turn_end := reply.get("turn_end"):
        stop = Settled(
            characters=len(source.text) - turn_end["characters_after"],
            id_bytes=len(checkpoint.ids) + turn_end["bytes_before"],
            earlier=checkpoint.settled,
        )
    whole = source.text + text
    settled = whole[: len(whole) - reply["unsettled"]]
    return checkpoint.extended(settled, base64.b64decode(reply["ids"]), stop)


def _token_ids(source: CallInput, reply: Json) -> TokenIds | None:
    if "sampled" not in reply:
        return None
    packed = source.checkpoint.ids + base64.b64decode(reply["all_new_ids"])
    return TokenIds(packed, reply["sampled"])


async def _send_release(post: Post, leases: list[str]) -> None:
    await post("release", {"leases": leases}, _ignore_reply)


def _ignore_reply(reply: Json) -> None:
    pass


class Adapted(NativeBackend):
    """Shares another backend's loop, connections and leases, and names an adapter in each call."""

    def __init__(self, base: NativeBackend, name: str) -> None:
        self._base = base
        self._loop = base._loop
        self._leases = base._leases
        self._post = base._post
        self._adapter = name

    async def _template(self, variables: Json | None) -> Template:
        return await self._base._template(variables)

    def close(self) -> None:
        """Nothing is this backend's own to close."""


class Engine(NativeBackend):
    """A model on this machine.

    It takes a model and the options of `radixlm_srt.Engine`, or one that is open, to share.
    """

    def __init__(self, model: Any = None, *, model_path: Any = None, **options: Any) -> None:
        self._server = bridge.LocalServer(model_path if model is None else model, options)
        super().__init__()
        self._attach(post=self._server.post, post_release=self._server.post)

    def close(self) -> None:
        super().close()
        self._server.close()


Runtime = Engine  # SGLang's name for a model that a program starts


class RuntimeEndpoint(NativeBackend):
    """A running `radixlm serve`. ``timeout`` is the longest that it may be silent on a request."""

    def __init__(
        self,
        base_url: str,
        api_key: str | None = None,
        verify: str | None = None,
        *,
        timeout: float | None = 600,
    ) -> None:
        super().__init__()

        def new_pool() -> Post:
            client = HttpClient(
                base_url, self._loop, api_key=api_key, timeout=timeout, verify=verify
            )
            return partial(_post_by_http, client)

        # Releases have their own pool, so that they never queue behind long requests.
        self._attach(post=new_pool(), post_release=new_pool())


def _post_by_http(
    client: HttpClient, name: str, fields: Json, on_event: OnEvent
) -> Coroutine[Any, Any, None]:
    for binary in ("ids", "file"):
        if binary in fields:
            fields = fields | {binary: base64.b64encode(fields[binary]).decode()}
    path = "/flush_cache" if name == "flush_cache" else f"/_program/{name}"
    return client.post(client.url.removesuffix("/v1") + path, fields, on_event)
