"""A run that does not keep the runtime waiting for the program.

It sends calls in chains, and has text computed as soon as it is known. Both need radixlm's own
runtime: on another backend this is a plain run.
"""

import asyncio
from contextlib import suppress
from functools import partial

from ..backends.base import CallInput, Post
from ..backends.native import NativeBackend
from ..bridge import OnEvent
from ..carry import Carry
from ..contents import Contents
from ..errors import BackendError
from ..executor import Run, enclosing_run
from ..history import History
from ..ir import Call, ForkPath, Gen, Json, Result
from ..options import Options
from ..primitives import ROUTING
from ..requests import request
from ..text.template import Template
from ..waiting import Signal, awaiting
from .chains import Chain
from .forecast import Forecast, place_of
from .links import LinkFinder, can_lead
from .pace import Pace
from .prefetch import Prefetcher

LONGEST_CHAIN = 64  # the runtime's MAX_LINKS


class CompiledRun(Run):
    """What it does ahead of the body is only ever an attempt, on which no result depends."""

    def __init__(self, name: str, options: Options, batch_index: int = 0) -> None:
        super().__init__(name, options, batch_index)
        self.first_state: Contents | None = None  # until the body begins
        self.forecast = Forecast()
        self.pace = Pace(self.body.done)
        self._is_native = isinstance(options.backend, NativeBackend)
        # A run's stop_regex is every gen's, and only the program can tell where those end.
        can_chain = self._is_native and "stop_regex" not in options.sampling
        self._longest_chain = LONGEST_CHAIN if can_chain else 1
        self._chains: dict[ForkPath, Chain] = {}  # each state's latest
        self._prefetcher = Prefetcher(self._loop, self.pace, self.forecast, self._compute)
        self.body.done.then(self._prefetcher.stop)
        self.ended.then(self._close_chains_soon)

    # What the body does

    def begin_body(self) -> None:
        super().begin_body()
        if self.first_state:  # The trace may know its text before the body appends any.
            self.appended(self.first_state)
            self.first_state = None

    def add(self, call: Call, carry: Carry) -> Carry:
        if call.step is None:  # A tool loop's replies all have the loop's own place.
            self.forecast.add(call)
            self._prefetcher.will_be_sent(call)
        return super().add(call, carry)

    def appended(self, contents: Contents) -> None:
        self.pace.appends += 1
        if self._is_native:
            self._prefetcher.appended(contents)
        super().appended(contents)

    def wait(self, needed: Signal) -> None:
        if not needed.is_set and enclosing_run.get() is self:
            self.pace.blocks_on(needed)
        super().wait(needed)

    # Chains

    async def _execute(self, call: Call, carry: Carry, own_carry: Carry) -> Result:
        await awaiting(self.ready(call.before))
        if self._may_lead(call) and not self._chain_for(call):
            await self.pace.pause(self.callers_loop)
        return await super()._execute(call, carry, own_carry)

    def _input(self, call: Call, carry: Carry, template: Template | None) -> CallInput:
        source = super()._input(call, carry, template)
        if self._may_lead(call) or self._chain_for(call):
            return source._replace(post=partial(self._post, call, source))
        return source

    def _may_lead(self, call: Call) -> bool:
        return self._longest_chain > 1 and can_lead(call)

    def _chain_for(self, call: Call) -> Chain | None:
        chain = self._chains.get(call.path)
        return chain if chain and chain.next_place == place_of(call) else None

    async def _post(
        self, call: Call, source: CallInput, name: str, fields: Json, on_event: OnEvent
    ) -> None:
        """Answer a call from the chain that has it, or from a new one, or else by itself."""
        if chain := self._chain_for(call):
            if await chain.answer(name, fields, on_event):
                return
            self._longest_chain //= 2  # The links after a wrong one were work in vain.

        finder = LinkFinder(call, source, name, fields)
        while len(finder.links) < self._longest_chain:
            if not await finder.add_next(self.forecast, self._rehearse):
                break
        backend = self.options.backend
        assert isinstance(backend, NativeBackend)
        if len(finder.links) > 1:
            chain = Chain(backend._post, finder.links, fields)
            self.watch(chain.request)
            self._chains[call.path] = chain
            if await chain.answer(name, fields, on_event):
                return
            self._longest_chain = 1  # The call is at fault, or the server takes no chains.
        await backend._post(name, fields, on_event)

    async def _rehearse(self, call: Call, carry: Carry, post: Post) -> None:
        source = super()._input(call, carry, await self._template_for(call.before))
        on_text = _ignore_text if self.options.stream else None
        await request(call, source._replace(post=post), self.options, self._batch_index, on_text)

    async def _template_for(self, history: History) -> Template | None:
        if not history.has_roles:
            return None
        if self.template is None:  # Only the trace has come to a role so far.
            return await self.options.backend._template(self.options.chat_template_kwargs)
        return await awaiting(self.chat_template())

    def _close_chains_soon(self) -> None:
        if any(chain.next_place for chain in self._chains.values()):
            with suppress(BackendError):  # A closed backend has cancelled them.
                for chain in self._chains.values():
                    self._loop.soon(chain.close)
        self._chains = {}

    # Text that is known early

    async def _compute(self, history: History, carry: Carry, path: ForkPath) -> None:
        """Have the runtime compute a text, and keep it under the run's lease."""
        if (chain := self._chains.get(path)) and chain.next_place:
            return  # It has the text already.
        if task := asyncio.current_task():
            self.watch(task)
        template = await self._template_for(history)
        with self._lock:
            if self.body.done.is_set:
                return
            self._lease = self._id
        call = Call(Gen(name=None, options={}), history, path, number=0)
        source = super()._input(call, carry, template)
        sampling = self.options.sampling
        routing = {name: sampling[name] for name in ROUTING if name in sampling}
        await self.options.backend._generate(source, routing | {"max_tokens": 0}, on_text=None)


def _ignore_text(text: str, meta: Json) -> None:
    pass
