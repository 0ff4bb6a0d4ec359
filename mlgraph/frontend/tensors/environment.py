"""What the code of a function can reach besides its arguments."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

from mlgraph.core.errors import CompileError
from mlgraph.core.signature import RANDOM_OFFSET, RANDOM_POSITION, RANDOM_SEED, RANK
from mlgraph.frontend.tensors.values import Cell, SparseMatrix


class RandomGenerator:
    """The states behind a program's random numbers."""

    def __init__(self) -> None:
        self.seed = Cell(RANDOM_SEED, "i64", (), fill=bytes(8))
        self.position = Cell(RANDOM_POSITION, "i64", (), fill=bytes(8))
        self.offset = Cell(RANDOM_OFFSET, "i64", (), fill=bytes(8))


class Ranks:
    """How many processes the program is compiled for, and the state that tells each which it is."""

    def __init__(self, count: int = 1) -> None:
        self.count = count
        self.own = Cell(RANK, "i64", (), fill=bytes(8))


class DataSource:
    """Where `load` finds its arrays. This one has none."""

    def load(self, environment: Environment, path: str, name: str, dtype: str | None) -> Cell | SparseMatrix:
        raise CompileError(f"cannot load {path}: only a source file can name data files")

    def absolute(self, source_file: str, path: str) -> str:
        """A path that a source file gives."""
        return os.path.abspath(os.path.join(os.path.dirname(source_file), path))

    def as_declared(self, value: Any, dtype: str) -> Any:
        """The value, or if it was loaded, perhaps the same data read straight into its declared type."""
        return value


@dataclass(eq=False)
class Environment:
    """Each source file has one. An importer, which has no source file, takes the defaults."""

    file: str = ""  # which paths are relative to
    generator: RandomGenerator = field(default_factory=RandomGenerator)
    data: DataSource = field(default_factory=DataSource)
    ranks: Ranks = field(default_factory=Ranks)
    default_float: str = "f32"
