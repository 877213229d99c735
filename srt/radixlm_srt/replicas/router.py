"""Puts the policy behind Ray Serve's request-router interface. It runs in the front's process, on a loop of its own."""

import asyncio
from functools import partial
from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from .forwarding import Ticket
from .policy import Policy

PATIENCE = 4  # times that a replica may fail to answer Ray's probe, each with a longer deadline


class PrefixRouter(RequestRouter):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._policy = Policy()
        self._candidates: dict[Any, RunningReplica] = {}
        self._listed: list[RunningReplica] | None = None

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Ray asks again, after a pause, if the choice is dead or does not answer."""
        assert pending_request is not None
        pending_request.routing_context.should_backoff = True
        if candidate_replicas is not self._listed:  # Ray makes a new list at each change.
            self._listed, self._candidates = candidate_replicas, {each.replica_id: each for each in candidate_replicas}
            self._policy.set_replicas(self._candidates)
        ticket: Ticket = pending_request.args[0]
        ticket.asked += 1
        if ticket.replica not in self._candidates or ticket.asked % PATIENCE == 0:
            ticket.avoid.add(ticket.replica)
            replica, loop = self._policy.route(ticket.prompt, ticket.avoid), asyncio.get_running_loop()
            ticket.replica = replica.name
            # Counted from the choice on, not from Ray's own notice, which comes too late for a burst.
            finish = partial(self._policy.finish, ticket.prompt, replica)
            ticket.ended.add_done_callback(lambda _: loop.call_soon_threadsafe(finish))
        return [[self._candidates[ticket.replica]]]
