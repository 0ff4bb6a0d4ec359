"""Limits far above real use. They turn a runaway program into a quick error at its line."""

from mlgraph.core import collectives
from mlgraph.core.errors import LimitError, Place

OPERATIONS = 150_000  # in one compiled graph, after unrolling
STEPS = 2_000_000  # statements, expressions, loop iterations and calls worked through at compile time
CALL_DEPTH = 200
NESTING = 200  # of expressions, blocks and lists
RANK = 16
LIST_LENGTH = 1_000_000  # counting the items of the lists inside it
INTEGER_BITS = 4096
ELEMENTS = 2**48  # in one tensor
EXCHANGED = collectives.MOST_ELEMENTS  # in one tensor of a collective


def within(amount: int, limit: int, what: str, hint: str | None = None, place: Place | None = None) -> None:
    if amount > limit:
        raise LimitError(f"{what} is over the limit of {limit:,}", place, hint)
