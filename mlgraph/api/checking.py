"""Checks a graph that nobody has called, and whose sizes must therefore be guessed.

An error under one guess may be the guess's fault. So the numbers in the error suggest other guesses, and
the error counts only if none of them gets past it, and it is the same error under them all.

A small guess may also leave a loop or a slice empty, as in `range(T // 256)`, and then the error shows no
number that would help. So an error of that sort must stand with large sizes too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import permutations
from typing import NamedTuple

from mlgraph.api.arguments import Arguments
from mlgraph.api.bounds import bounds_of
from mlgraph.api.engine import Engine
from mlgraph.api.sizes import size_names, sized_type
from mlgraph.api.source import Request
from mlgraph.core.errors import AssertError, Error, LimitError, MissingError, ResultError
from mlgraph.core.messages import Message, joined
from mlgraph.core.signature import CountNeededError, Dense, Sparse

_UNIT = 24  # first guesses are its multiples, which most programs can split and pool
_USUAL_SIZES = (28, 32, 64, 224)  # of images, whose errors seldom show the size that would fit
_MOST_GUESSES = 80
_LARGE_SIZES = (_UNIT * 2**6 * 5**3, _UNIT * 2**18)

Sizes = Mapping[str, int]


class Finding(NamedTuple):
    error: Error
    sizes: Sizes  # the guess that gave it
    certain: bool = False


def check_graph(engine: Engine, graph: str, given: Sizes) -> Finding | None:
    finding = _search(engine, graph, given)
    if finding is None or not _may_be_from_emptiness(finding.error):
        return finding
    guessed = tuple(finding.sizes)
    for names in dict.fromkeys([*((name,) for name in guessed), guessed]) if guessed else ():
        found = []
        for size in _LARGE_SIZES:
            if (larger := _search(engine, graph, {**given, **dict.fromkeys(names, size)})) is None:
                return None
            found.append(larger)
        is_filled = names == guessed or not _may_be_from_emptiness(found[0].error)
        if len({each.error.message for each in found}) == 1 and is_filled and _is_free_of_sizes(found[0]):
            return found[0]  # it stood in the code that was skipped
    return finding


def _message_of(error: Error) -> Message:
    return Message("{}", error.message)


def _may_be_from_emptiness(error: Error) -> bool:
    parts = _message_of(error).parts
    return isinstance(error, MissingError) or 0 in parts or None in parts


def _is_free_of_sizes(finding: Finding) -> bool:
    return finding.certain and not isinstance(finding.error, AssertError | LimitError)


def _search(engine: Engine, graph: str, given: Sizes) -> Finding | None:
    parameters = [each for each in engine.source.outline.graphs[graph] if not each.optional]
    given = bounds_of(parameters) | dict(given)  # one check serves every value of such a size

    def check(types: Mapping[str, Dense | Sparse]) -> None:
        engine.planner.check(Request(graph, Arguments(graph, parameters, (), types).signature))

    def attempt(guess: Sizes) -> Finding | None:
        try:
            with engine.serving():
                types = {
                    each.name: sized_type(engine.source, graph, each, {**given, **guess})
                    for each in parameters
                }
                try:
                    check(types)
                except CountNeededError:
                    types |= {
                        name: each._replace(stored=_UNIT)
                        for name, each in types.items()
                        if isinstance(each, Sparse)
                    }
                    check(types)
        except Error as error:
            # A subgraph may return what only another graph can take, such as a sparse matrix.
            if graph in engine.source.outline.entry_points or not isinstance(error, ResultError):
                return Finding(error, guess)
        return None

    free = [name for name in size_names(parameters) if name not in given]
    first = attempt({name: _UNIT * number for number, name in enumerate(free, 1)})
    if first is None:
        return None
    if not free:
        return first._replace(certain=True)
    tried, passed = [first.sizes], [_site(first.error)]
    alike, guesses = [first], _suggested_by(first)
    while (guess := next((each for each in guesses if each not in tried), None)) is not None:
        if len(tried) == _MOST_GUESSES:
            return alike[0]
        tried.append(guess)
        if (finding := attempt(guess)) is None:
            return None
        if _site(finding.error) == passed[-1]:
            alike.append(finding)
        elif _site(finding.error) not in passed and _is_later(finding.error, alike[0].error):
            passed.append(_site(finding.error))
            alike, guesses = [finding], _suggested_by(finding)
    return _judged(alike)


def _site(error: Error) -> object:
    return error.place, tuple(error.calls)


def _is_later(error: Error, other: Error) -> bool:
    def path(each: Error) -> list[tuple[int, ...]]:
        places = [*(place for _, place in reversed(each.calls)), each.place]
        return [(place.line,) if place else () for place in places]

    return path(error) >= path(other)


def _suggested_by(finding: Finding) -> Iterator[Sizes]:
    error, sizes, _ = finding
    yield {name: size + _UNIT * len(sizes) for name, size in sizes.items()}
    literals = error.literals if isinstance(error, AssertError) else ()
    facts = joined(" ", [error.message, *literals])
    shapes = [shape for shape in facts.shapes if shape and min(shape) >= 0]
    for ours, theirs in permutations(shapes, 2):
        wanted = dict(zip(reversed(ours), reversed(theirs)))
        yield {name: wanted.get(size, size) for name, size in sizes.items()}
    numbers = list(dict.fromkeys([*map(abs, facts.numbers), *map(math.prod, shapes)]))
    numbers = [each for each in numbers if each < 2**63]
    mentioned = [name for name, size in sizes.items() if size in numbers] or list(sizes)
    for number in [*filter(None, numbers), *(each + 1 for each in numbers if each not in sizes.values())]:
        yield from ({**sizes, name: number} for name in mentioned)
        yield {**sizes, **dict.fromkeys(mentioned, number)}
        yield {**sizes, **dict.fromkeys(mentioned, 1), mentioned[-1]: number}
    yield from (dict.fromkeys(sizes, size) for size in _USUAL_SIZES)


def _judged(alike: list[Finding]) -> Finding:
    """Certain if the messages differ only in the sizes themselves, which are then given their names."""
    first = alike[0]
    messages = [_message_of(each.error) for each in alike]
    if isinstance(first.error, AssertError) or len({each.wording for each in messages}) > 1:
        return first
    guesses = {name: tuple(each.sizes[name] for each in alike) for name in first.sizes}
    words: list[str | int] = []
    for numbers in zip(*(each.numbers for each in messages)):  # that one word shows, guess by guess
        if len(set(numbers)) == 1:
            words.append(numbers[0])
        elif names := [name for name, sizes in guesses.items() if sizes == numbers]:
            words.append(names[0])
        else:
            return first
    first.error.message = messages[0].with_numbers(words)
    return first._replace(certain=True)
