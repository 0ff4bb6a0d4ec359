"""Makes kernels of the C and CUDA files beside this one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mlgraph.core.errors import CompileError
from mlgraph.dialects.types import TensorType, Value
from mlgraph.transforms.kernel.scheduled import Grid, Source, Tasks, kernel_from_text
from mlgraph.transforms.tensor.rewriter import Rewriter

LONGEST = 2**31 - 1  # of a row: a position shares 64 bits with a code


def text_of(file: str, **fillings: object) -> str:
    """With `$NAME` filled in."""
    text = Path(__file__).with_name(file).read_text(encoding="utf-8")
    for name, filling in fillings.items():
        text = text.replace(f"${name}", str(filling))
    return text


def rows_and_length(keys: Value) -> tuple[int, int]:
    length = keys.type.shape[-1]
    if length > LONGEST:
        raise CompileError(f"cannot sort an axis of {length:,} elements: the limit is {LONGEST:,}")
    return keys.type.size // length, length


class Kernels(NamedTuple):
    """What the kernels of one sort have in common."""

    rewriter: Rewriter
    name: str
    preamble: Sequence[str]
    fillings: Mapping[str, object]
    constants: Mapping[str, int]

    def add(
        self, file: str, launch: Tasks | Grid, operands: Mapping[str, Value],
        results: Mapping[str, TensorType], **constants: int,
    ) -> Sequence[Value]:  # fmt: skip
        text = text_of(file, **self.fillings)
        definitions = [f"const i64 {name} = {int(n)};" for name, n in {**self.constants, **constants}.items()]
        source = Source(text, [*operands, *results], definitions, file, preamble=self.preamble)
        op = kernel_from_text(self.name, "sort", [*operands.values()], [*results.values()], source, launch)
        return self.rewriter.insert(op)
