"""The processes that carry out one command: this one alone, or with `--mpi`, all that the launcher started.

A rank may fail by itself, as on a file that only it reads. It then goes to the end of the command and waits.
That splits the others' next activity, so they follow, and rank 0 says what went wrong first.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from mlgraph.cli.outcome import Outcome
from mlgraph.core.errors import Error, InputError, RunError
from mlgraph.exec.ranks import group_of
from mlgraph.exec.ranks.verdicts import ranks_named

T = TypeVar("T")

_MOST_WAITS = 100  # each is an activity that the others fail. Only a rank that has gone needs so many


class Job:
    def __init__(self, comm: Any = None) -> None:
        self.comm, self.group = comm, group_of(comm)
        self.is_first = self.group.rank == 0

    def require_alike(self, options: Mapping[str, object]) -> None:
        """Those that decide what the ranks do together."""
        first, *others = self.group.everyones("starting", options)
        for name, value in first.items():
            for rank, own in enumerate(others, 1):
                if own[name] != value:
                    raise InputError(
                        f"rank 0 and rank {rank} differ in {name}, which must be the same on all"
                    )

    def call_out(self) -> None:
        """Interrupt the others, in whatever they are doing."""

        def interrupt() -> None:
            raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            self.group.together("stopping", interrupt)

    def regroup(self, value: T) -> list[T]:
        """Every rank's value. Whatever else the others try to do together first, it fails."""
        return [each for _, each in self._waits_and_values(value, is_ending=False)]

    def conclude(self, own: Outcome) -> Outcome:
        """The one outcome of all the ranks."""
        try:
            arrivals = self._waits_and_values(own, is_ending=True)
        except RunError as error:
            return own if own.status else Outcome(1, f"error: {error}")
        failures = [(waits, rank, each) for rank, (waits, each) in enumerate(arrivals) if each.status]
        if not failures:
            return own
        longest = max(waits for waits, _, _ in failures)
        causes = {rank: each for waits, rank, each in failures if waits == longest}
        status, complaint = max(causes.values(), key=lambda each: (bool(each.complaint), each.status))
        if not complaint:  # the command has said it in passing, where only rank 0 is heard
            return Outcome(
                status, "" if 0 in causes else f"{ranks_named([*causes])} ended with status {status}"
            )
        alike = [rank for rank, each in causes.items() if each.complaint == complaint]
        return Outcome(status, self.attributed(complaint, alike))

    def attributed(self, text: str, ranks: Sequence[int]) -> str:
        """Its first line names the ranks that it is true of, unless that is all of them."""
        first, newline, rest = text.partition("\n")
        return first + f" (on {ranks_named(ranks)})" * (len(ranks) < self.group.size) + newline + rest

    def _waits_and_values(self, value: T, is_ending: bool) -> list[tuple[int, T]]:
        """Both kinds of wait are one activity, or each would try to outlast the other."""
        for waits in range(_MOST_WAITS):
            try:
                arrivals = self.group.everyones("finishing", (is_ending, (waits, value)))
            except (Error, KeyboardInterrupt):
                continue
            if len({ends for ends, _ in arrivals}) == 1:
                return [each for _, each in arrivals]
            if not is_ending:
                break
        raise RunError("the other ranks cannot be reached")
