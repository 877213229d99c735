"""Sends one request to every replica, and gathers the replies."""

import asyncio
from contextlib import suppress
from typing import Any

import orjson

from ..api.errors import ApiError
from ..common.errors import EngineError
from .forwarding import Answer, Forwarded, ReplyChunk
from .ray_internals import separate_results
from .relay import RAY_ERRORS

QUICK_PATHS = ("/health", "/metrics", "/server_info", "/get_server_info", "/_program/release")
QUICK_SECONDS = 3
SLOW_SECONDS = 600  # for the other paths, which wait for a step or write a trace


async def ask_all(
    handle: Any, request: Forwarded, *, one_will_do: bool = False
) -> dict[str, bytes]:
    """Return the body of each replica's reply, by its name, or raise if one refuses the request.

    A replica that has failed or is silent is left out, since Ray is replacing it. With
    ``one_will_do``, the wait ends at the first good reply.
    """
    replies = await _gather_replies(handle, request, one_will_do)
    for reply in replies.values():
        if reply.status not in (200, 503):
            fault = orjson.loads(reply.body)["error"]
            raise ApiError(reply.status, fault["message"], fault["param"], fault["code"])
    bodies = {name: reply.body for name, reply in replies.items() if reply.status == 200}
    if not bodies:
        raise EngineError("No replica is serving")
    return bodies


async def _gather_replies(
    handle: Any, request: Forwarded, one_will_do: bool
) -> dict[str, ReplyChunk]:
    """The replies that come in time, whatever their status."""
    seconds = QUICK_SECONDS if request.path in QUICK_PATHS else SLOW_SECONDS
    replies: dict[str, ReplyChunk] = {}
    tasks: list[asyncio.Task[Answer]] = []
    with suppress(*RAY_ERRORS, TimeoutError):
        async with asyncio.timeout(seconds):
            results = await separate_results(handle.broadcast("answer", request))
            tasks = [asyncio.create_task(result) for result in results]
            for next_answer in asyncio.as_completed(tasks):
                try:
                    answer = await next_answer
                except RAY_ERRORS:
                    continue
                replies[answer.replica] = answer.reply
                if one_will_do and answer.reply.status == 200:
                    break
    for task in tasks:
        task.cancel()
    return replies
