"""Knows which adapter sits in which seat, and ties each job to its adapter as it arrives."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from ..common.errors import RequestError, StartupError
from ..common.messages import NO_SEAT, Job


class Seated(NamedTuple):
    seat: int
    digest: str  # of the adapter's content


BASE_MODEL = Seated(NO_SEAT, digest="")


class Seating:
    """A job keeps the seat that it arrived to, even if the name is then unloaded or replaced."""

    def __init__(self, seats: int) -> None:
        self._seats = seats
        self.by_name: dict[str, Seated] = {}

    def bind(self, job: Job) -> Job:
        """The job with its seat, and with its adapter's content in the salt that keys the tree.

        The base model's salts get a prefix too, so that none can spell an adapter's.
        """
        seated = BASE_MODEL if job.lora is None else self.by_name.get(job.lora)
        if seated is None:
            raise RequestError(f"The adapter {job.lora!r} was unloaded as the request arrived")
        return replace(job, seat=seated.seat, cache_salt=f"{seated.digest}:{job.cache_salt}")

    def free_seat(self, name: str, open_jobs: Iterable[Job]) -> int:
        """A seat for ``name`` that no other name has, and that no open job uses."""
        taken = {seated.seat for other, seated in self.by_name.items() if other != name}
        if len(taken) == self._seats:
            raise StartupError(
                f"There is room for {self._seats}, and all are loaded. "
                "Unload one, or start with a higher max_loras."
            )
        taken.update(job.seat for job in open_jobs)
        for seat in range(self._seats):
            if seat not in taken:
                return seat
        raise StartupError(
            "Open requests still use the adapter whose place it would take. "
            "Try again when they have ended, or start with a higher max_loras."
        )
