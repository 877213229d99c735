"""Puts the policy behind Ray Serve's interface for request routers.

It runs in the front's process, on an event loop of its own.
"""

import asyncio
from collections.abc import Hashable
from functools import partial
from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from .forwarding import Ticket
from .policy import Policy

PATIENCE = 4  # times that a replica may fail to answer Ray's probe, each with a longer deadline


class PrefixRouter(RequestRouter):
    """Gives Ray one replica for each request: the policy's choice."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._policy = Policy()
        self._candidates: dict[Hashable, RunningReplica] = {}  # by id
        self._stores: dict[str | None, Hashable] = {}  # their ids, by the names of their stores
        self._listed: list[RunningReplica] | None = None  # the list that they were read from

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        """Name the replica for a request.

        Ray asks again, after a pause, if that one is dead or does not answer. It is given the same
        one until that is gone, or patience runs out.
        """
        assert pending_request is not None
        pending_request.routing_context.should_backoff = True
        if candidate_replicas is not self._listed:  # Ray makes a new list at each change.
            self._set_candidates(candidate_replicas)

        ticket: Ticket = pending_request.args[0]
        ticket.asked += 1
        if ticket.replica not in self._candidates or ticket.asked % PATIENCE == 0:
            ticket.avoid.add(ticket.replica)
            self._route(ticket)
        return [[self._candidates[ticket.replica]]]

    def _set_candidates(self, replicas: list[RunningReplica]) -> None:
        self._listed = replicas
        self._candidates = {replica.replica_id: replica for replica in replicas}
        self._stores = {replica.replica_id.unique_id: replica.replica_id for replica in replicas}
        self._policy.set_replicas(self._candidates)

    def _route(self, ticket: Ticket) -> None:
        """Choose a ticket's replica, and count it as load there until the ticket ends.

        The count starts at the choice. Ray's own notice would come too late for a burst.
        """
        replica = self._policy.route(ticket.key, ticket.avoid, self._stores.get(ticket.key.store))
        ticket.replica = replica.name
        finish = partial(self._policy.finish, ticket.key, replica)
        loop = asyncio.get_running_loop()
        ticket.ended.add_done_callback(lambda _: loop.call_soon_threadsafe(finish))
