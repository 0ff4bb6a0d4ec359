"""What each importer's `read(path, content)` gives, and how an importer says no."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from mlgraph.core.elements import Array


class Legend(NamedTuple):
    """How a text corresponds to the model that it came from, for users who never see the text."""

    sizes: Mapping[str, str] = {}  # the text's name for each size that the model names
    origins: Mapping[str, Sequence[tuple[range, str]]] = {}  # by statement: the node behind each span of it

    def origin_at(self, line: str, offset: int) -> str | None:
        offset -= len(line) - len(line.lstrip())
        around = [each for each in self.origins.get(line.strip(" {"), ()) if offset in each[0]]
        return min(around, key=lambda each: len(each[0]))[1] if around else None


class Imported(NamedTuple):
    text: str
    arrays: Mapping[str, Array]  # what the text loads from the file of weights
    trained: Sequence[str]  # those of them that `weights` lists
    untrained: Sequence[str]  # the other states
    advice: Sequence[str]  # how to train it
    warnings: Sequence[str]  # where training may not be what the user expects
    legend: Legend = Legend()


class Reading(NamedTuple):
    """A model in memory. The cache names the file of weights after all that was read, so that comes first."""

    external: list[str]  # the other files that it came from
    translate: Callable[[str], Imported]  # given the file of weights, as the text is to name it


def refusal_message(name: str, refusals: Mapping[str, Sequence[str]]) -> str:
    """`refusals` has the places of each thing that is not supported."""
    lines = [f"{name} uses what mlgraph does not support:"]
    for what, places in refusals.items():
        others = len(set(places)) - 1
        lines.append(f"  {what}, at {places[0]}" + f" and {others} more" * bool(others))
    return "\n".join(lines)
