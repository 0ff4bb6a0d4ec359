"""The text of an error that still knows which of its words are sizes.

`mlgraph check` guesses a graph's sizes, and learns from each error what to try next and whether the sizes are
to blame. It reads that here, never from the text. So a message that shows a size, a shape or a type is a
`Message`, and any other is a plain string.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, Self

from mlgraph.core.sizes import Size, is_static


class Typed(Protocol):
    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> Sequence[int]: ...


Fact = str | int | list[int] | Typed | None


class Message(str):
    """`Message("cannot reshape {} to {}", x.type, [5, 7])` reads "cannot reshape f32[24] to [5, 7]"."""

    parts: tuple[str | int | None, ...]
    shapes: tuple[tuple[int, ...], ...]

    def __new__(cls, template: str, *facts: Fact) -> Self:
        first, *texts = template.split("{}")
        parts: list[str | int | None] = [first]
        shapes: list[tuple[int, ...]] = []
        for fact, text in zip(map(_spelt, facts), texts, strict=True):
            if isinstance(fact, Message):
                parts += fact.parts
                shapes += fact.shapes
            else:
                parts.append(fact)
            parts.append(text)
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts, message.shapes = tuple(parts), tuple(shapes)
        return message

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    @property
    def numbers(self) -> list[int]:
        return [part for part in self.parts if isinstance(part, int)]

    @property
    def wording(self) -> str:
        """The same for messages that differ only in their numbers."""
        return self.with_numbers("#" for _ in self.numbers)

    def with_numbers(self, words: Iterable[str | int]) -> Message:
        """The message, with one of these words in the place of each number."""
        remaining = iter(words)
        return joined("", (next(remaining) if isinstance(part, int) else part for part in self.parts))


def joined(separator: str, facts: Iterable[Fact]) -> Message:
    facts = list(facts)
    return Message(separator.join("{}" for _ in facts), *facts)


def _spelt(fact: Fact) -> str | int | None:
    if isinstance(fact, Size):
        return str(fact)
    if fact is None or isinstance(fact, str | int):
        return str(fact) if isinstance(fact, bool) else fact
    if isinstance(fact, list):
        shape = Message("[{}]", joined(", ", (x if isinstance(x, Size) else int(x) for x in fact)))
        shape.shapes = (tuple(fact),) if is_static(fact) else ()
        return shape
    return Message("{}{}", fact.dtype, list(fact.shape)) if fact.shape else fact.dtype


def readable_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
