"""`use_tools`: asks the model, runs the calls that it makes, and asks again until it answers."""

import asyncio
import inspect
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from .carry import Carry
from .history import History
from .ir import Call, Gen, Item, Offer, Result, Role, terms_of
from .tools import ToolCall, result_text, tool_result
from .waiting import awaiting, in_own_thread

if TYPE_CHECKING:
    from .executor import Run

FOR_THE_MODEL = (Exception, SystemExit)  # A tool that wraps a command line may exit.

# The call of the loop whose tool is executing, if any.
enclosing_loop: ContextVar[Call | None] = ContextVar("enclosing_loop", default=None)


class ToolLoop:
    """Fills in the steps of one call, which stands within an assistant's message.

    Each reply is a call of its own. The last goes into the message that is open at the end.
    """

    def __init__(self, run: "Run", call: Call, carry: Carry) -> None:
        self._run = run
        self._call = call
        self._history = call.before
        self._previous = call.previous
        self.carry = carry  # of the latest reply

    async def answer(self) -> Result:
        op = cast(Gen, self._call.op)
        max_steps = cast(int, op.max_steps)
        op = replace(op, max_steps=None)
        for step in range(max_steps):
            reply = await self._ask(op, step)
            calls = self._run.tool_calls(reply)
            if not calls:
                return _with_counts(reply.result, step, reached_limit=False)
            await self._run_tools(calls)
            op = replace(op, must_call=False)

        self._append(Offer(tools=()))  # Now it has to answer with what it has.
        reply = await self._ask(replace(op, tools=()), max_steps)
        return _with_counts(reply.result, max_steps, reached_limit=True)

    async def _ask(self, op: Gen, step: int) -> Call:
        outer = self._call
        reply = Call(
            op, self._history, outer.path, outer.number, outer.choice, self._previous, step=step
        )
        if step == 0:
            reply.forked_at = outer.forked_at
        self.carry = self._run.add(reply, self.carry)
        self._previous = reply
        self._append(reply)
        await awaiting(reply.outcome())
        return reply

    async def _run_tools(self, calls: list[ToolCall]) -> None:
        """Run the calls side by side, and append their results in the order of the calls."""
        values = await asyncio.gather(*map(self._value_or_error, calls))
        self._append(Role("assistant", begins=False))
        for call, value in zip(calls, values, strict=True):
            for item in terms_of(tool_result(call, value)):
                self._append(cast(Item, item))
        self._append(Role("assistant", begins=True))

    async def _value_or_error(self, call: ToolCall) -> Any:
        enclosing_loop.set(self._call)
        if call._is_async:
            value = call()
        else:
            value = await in_own_thread(partial(_called, call), "radixlm-tool")
        if not inspect.isawaitable(value):
            return value
        # On the caller's loop if there is one, since a tool may use a client that belongs to it.
        loop = self._run.callers_loop
        if loop is None or loop.is_closed():
            loop = asyncio.get_running_loop()
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(_awaited(value), loop))

    def _append(self, item: Item) -> None:
        self._history = self._history.plus(item)
        self._call.steps.append(item)
        self._call.announce()


def refuse_to_wait_for_own_loop(history: History) -> None:
    """A text that has a loop in it is not known until the loop's tools have returned."""
    loop = enclosing_loop.get()
    if loop and not loop.done.is_set and any(item is loop for item in reversed(history)):
        raise RuntimeError(
            "A tool cannot read the text of its own state, which is waiting for that tool. "
            "Read it before use_tools."
        )


def _with_counts(result: Result, steps: int, reached_limit: bool) -> Result:
    return replace(result, meta=result.meta | {"steps": steps, "reached_max_steps": reached_limit})


async def _awaited(awaitable: Any) -> Any:
    try:
        return await awaitable
    except FOR_THE_MODEL as error:
        return error
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        return error  # Only something that the tool awaited was cancelled.


def _called(call: ToolCall) -> Any:
    """A plain function's result as text, its error, or what it gave to be awaited."""
    try:
        value = call()
        # Written here, since the code of a generator runs only as it is read.
        return value if inspect.isawaitable(value) else result_text(value)
    except BaseException as error:
        return error
