"""The ranks that share a model. This group has one, so it has nobody to wait for. `MpiGroup` has several."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn, TypeVar

from mlgraph.core.errors import InputError, RunError
from mlgraph.exec.host import core_count

T = TypeVar("T")


class AbandonedError(RunError):
    """Another rank has failed, or is doing something else. `together` finds out which, and raises that."""

    def __init__(self) -> None:
        super().__init__("the other ranks have left this call")


class Group:
    rank, size = 0, 1
    local_rank = 0  # among those on this host

    def cores(self) -> int:
        """This rank's share of those that it may use."""
        return core_count()

    def everyones(self, activity: str, value: T) -> list[T]:
        """Each rank's value, as an activity of its own."""
        return self.together(activity, lambda: self.share(value))

    def together(self, activity: str, work: Callable[[], T], outlasts_calls: bool = False) -> T:
        """Do what every rank must do at once. If it raises on one, or they differ, it raises on all.

        `activity` completes "rank 1 is ...". The methods below may be used only inside. With
        `outlasts_calls` it waits for ranks that are still in the call that an interrupt is stopping.

        This is no context manager, since Ctrl-C can fall between one and its `with`.
        """
        return work()

    def meet(self, site: str, tag: int, vote: int = 0) -> bool:
        """Wait until all ranks are here, with the same 32-bit tag. Says whether all have the same vote too.

        `site` completes "rank 1 has reached ...". No data may be exchanged but straight after a meeting.
        """
        return True

    def share(self, value: T, site: str = "", tag: int = 1) -> list[T]:
        """Meet, and then give every rank's value."""
        return [value]

    def hand_over(self, memory: memoryview, sender: int, site: str) -> None:
        """Meet, and then fill rank 0's memory from the sender's. It must be under 2 GiB."""

    def conclude(self) -> None:
        """The last meeting, after which nothing may fail. `together` holds it at its end, if it is due."""

    def heed_alarms(self) -> None:
        """Raises if a rank that has failed is waiting for this one. For work that goes long unmet."""

    def abort(self, error: BaseException) -> NoReturn:
        """End the job. For a fault that leaves the others waiting where no meeting can reach them."""
        raise error

    def require_size(self, size: int) -> None:
        if size != self.size:
            raise InputError(
                f"the program has a collective for {size} ranks, but the model has {self.size}",
                hint="pass a communicator of that size as comm=",
            )


ALONE = Group()
