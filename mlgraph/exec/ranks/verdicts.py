"""From what each rank says after a meeting has split, the one error that they all raise."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlgraph.core.errors import CompileError, DeviceError, Error, InputError, MismatchError, Place, RunError

ENDING = "ending"  # the activity of a process that exits
_KINDS = (MismatchError, InputError, CompileError, DeviceError, RunError)  # each before those that it extends
_MOST_LISTED = 4  # different things that ranks are doing


class Fault(NamedTuple):
    """An exception, as data that any rank can read."""

    kind: type[BaseException] | None  # None unless it is ours, or an interrupt
    message: str
    place: Place | None = None
    hint: str | None = None
    calls: Sequence[tuple[str, Place]] = ()
    source_line: str | None = None

    @property
    def is_foreign(self) -> bool:
        return self.kind is None


class Report(NamedTuple):
    rank: int
    activity: str
    site: str
    tag: int
    fault: Fault | None
    handles: Fault | None  # what it is cleaning up after
    has_sent_alarms: bool

    @property
    def is_interrupted(self) -> bool:
        return any(each and each.kind is KeyboardInterrupt for each in (self.fault, self.handles))


def fault_of(error: BaseException) -> Fault:
    if isinstance(error, KeyboardInterrupt):
        return Fault(KeyboardInterrupt, "interrupted")
    if not isinstance(error, Error):
        return Fault(None, f"{type(error).__name__}: {error}".removesuffix(": "))
    kind = next((each for each in _KINDS if isinstance(error, each)), Error)
    calls = [(str(graph), place) for graph, place in error.calls]
    return Fault(
        kind, f"{error.message}", error.place, error.hint and f"{error.hint}", calls, error.source_line
    )


def verdict(reports: Sequence[Report]) -> BaseException:
    """An interrupt comes first, so that every rank takes the way out that its program has for one."""
    if interrupted := [each.rank for each in reports if each.is_interrupted]:
        return KeyboardInterrupt(f"interrupted on {ranks_named(interrupted)}")
    if fault := next((each.fault for each in reports if each.fault), None):
        alike = [each.rank for each in reports if each.fault == fault]
        kind = fault.kind if fault.kind and issubclass(fault.kind, Error) else RunError
        where = f" (on {ranks_named(alike)})" * (len(alike) < len(reports))
        error = kind(fault.message + where, fault.place, fault.hint, fault.calls)
        error.source_line = fault.source_line
        return error
    if leaver := next((each for each in reports if each.activity == ENDING), None):
        return ended(leaver)
    if len({each.activity for each in reports}) > 1:
        return RunError(
            f"the ranks are out of step: {_who(reports, 'is', 'are', _doing)}",
            hint="every rank must make the same calls, saves and loads, in the same order",
        )
    first_tags = {each.site: each.tag for each in reversed(reports)}

    def reached(report: Report) -> str:
        return report.site + ", with other shapes or derivatives" * (report.tag != first_tags[report.site])

    places = _who(reports, "has reached", "have reached", reached)
    return RunError(
        f"the ranks disagree while {reports[0].activity}: {places}",
        hint="every rank must reach the same collectives in the same order, with tensors of the same shapes",
    )


def _doing(report: Report) -> str:
    return report.activity + _cause(report)


def _cause(report: Report) -> str:
    return f", after {report.handles.message}" if report.handles else ""


def ended(leaver: Report) -> RunError:
    return RunError(
        f"rank {leaver.rank} has ended{_cause(leaver)}, so the others cannot go on",
        hint="every rank must make the same calls; for work on one rank, load a model without comm=",
    )


def _who(reports: Sequence[Report], one: str, several: str, doing: Callable[[Report], str]) -> str:
    groups: dict[str, list[int]] = {}
    for each in reports:
        groups.setdefault(doing(each), []).append(each.rank)
    parts = [f"{ranks_named(x)} {one if len(x) == 1 else several} {what}" for what, x in groups.items()]
    return "; ".join(parts[:_MOST_LISTED]) + "; and so on" * (len(parts) > _MOST_LISTED)


def ranks_named(numbers: Sequence[int]) -> str:
    """`rank 1`, `rank 1 and rank 3`, `rank 0 and 6 others`."""
    rest = f" and rank {numbers[1]}" if len(numbers) == 2 else f" and {len(numbers) - 1} others"
    return f"rank {numbers[0]}" + rest * (len(numbers) > 1)
