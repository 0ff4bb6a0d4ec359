"""`model.state`: reading, assigning, saving and loading a program's states."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mlgraph.api.arguments import as_array
from mlgraph.api.engine import Engine
from mlgraph.elements import Array, describe
from mlgraph.errors import InputError, did_you_mean
from mlgraph.exec.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from mlgraph.signature import RANDOM_POSITION, RANDOM_SEED


class UnknownStateError(InputError, KeyError):
    pass


class State(Mapping[str, Array]):
    """Each value is a NumPy copy. Slots appear once the graph that declares them has been called."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._store = engine, engine.store
        self._declared = [name for name in self._names() if name in engine.store.states]

    def _names(self) -> list[str]:
        own = [name for name, each in self._store.states.items() if not each.declaration.constant]
        return [name for name in (*own, *self._store.held) if name not in (RANDOM_SEED, RANDOM_POSITION)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __contains__(self, name: object) -> bool:
        stored = self._store.states.get(name)  # type: ignore[call-overload]
        return name in self._store.held or (
            bool(stored) and not stored.declaration.constant and name not in (RANDOM_SEED, RANDOM_POSITION)
        )

    def __getitem__(self, name: str) -> Array:
        with self._engine.serving():
            return self._value(name).copy()

    def __setitem__(self, name: str, value: Any) -> None:
        with self._engine.serving():
            if name not in self and not self._is_slot(name):
                raise self._unknown(name)
            self._assign(name, self._converted(name, value, f"the value for {name}", broadcasts=True))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every state, slot and the generator's position. The file is replaced whole or not at all."""
        with self._engine.serving():
            states = self._store.states
            generator = [
                int(states[name].on_host()) if name in states else None
                for name in (RANDOM_SEED, RANDOM_POSITION)
            ]
            write_checkpoint(path, Checkpoint({name: self._value(name) for name in self}, *generator))

    def load(self, path: str | os.PathLike[str], strict: bool = True) -> None:
        """Assign from a file, or change nothing. `strict=False` skips names that only one side has."""
        with self._engine.serving():
            arrays, seed, position = read_checkpoint(path)
            unknown = [name for name in arrays if name not in self and not self._is_slot(name)]
            missing = [name for name in self._declared if name not in arrays]
            if strict and (unknown or missing):
                faults = [
                    f"{what} {_listing(names)}"
                    for what, names in (("it lacks", missing), ("the program has no", unknown))
                    if names
                ]
                raise InputError(
                    f"{path} does not match the program: {', and '.join(faults)}",
                    hint="strict=False skips these",
                )
            values = {
                name: self._converted(name, value, f"{name} in {path}")
                for name, value in arrays.items()
                if name not in unknown
            }
            self._engine.initialise(missing)
            # A slot that the file lacks starts afresh, as it would in the run that saved the file.
            for name in self:
                if name not in values and name not in self._declared and name.rpartition(".")[0] in values:
                    self._reset(name)
            for name, value in values.items():
                self._assign(name, value)
            if seed is not None and position is not None and RANDOM_SEED in self._store.states:
                self._restore_generator(seed, position)

    def __repr__(self) -> str:
        return f"<mlgraph state: {_listing(list(self)) or 'empty'}>"

    def _value(self, name: str) -> Array:
        if name not in self:
            raise self._unknown(name)
        if name in self._store.held:
            return self._store.held[name]
        self._engine.initialise([name])
        return self._store.states[name].on_host()

    def _is_slot(self, name: str) -> bool:
        owner, dot, _ = name.rpartition(".")
        return bool(dot) and (owner in self or self._is_slot(owner))

    def _unknown(self, name: str) -> InputError:
        hint = did_you_mean(str(name), self) or f"its states are {_listing(list(self)) or 'none'}"
        return UnknownStateError(f"the program has no state '{name}'", hint=hint)

    def _converted(self, name: str, value: Any, what: str, broadcasts: bool = False) -> Array:
        if name not in self._store.states:
            return as_array(value, what).copy()
        _, dtype, shape, *_ = self._store.states[name].declaration
        array = as_array(value, what, dtype)
        if array.shape != shape and not (broadcasts and array.ndim == 0):
            raise InputError(
                f"{what} is {describe(dtype, array.shape)}, but the state is {describe(dtype, shape)}"
            )
        return array

    def _assign(self, name: str, value: Array) -> None:
        if name in self._store.states:
            self._store.states[name].assign(value)
        else:
            self._store.held[name] = value

    def _reset(self, name: str) -> None:
        if self._store.held.pop(name, None) is None:
            self._store.states[name].current.clear()
            for callback in self._engine.on_reset:
                callback()

    def _restore_generator(self, seed: int, position: int) -> None:
        states = self._store.states
        if int(states[RANDOM_SEED].on_host()) != seed:
            for name, stored in states.items():  # a const may have been drawn with the other seed
                if stored.declaration.constant and stored.declaration.file is None:
                    self._reset(name)
        states[RANDOM_SEED].assign(np.array(seed))
        states[RANDOM_POSITION].assign(np.array(position))


def _listing(names: list[str]) -> str:
    return ", ".join(names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)
