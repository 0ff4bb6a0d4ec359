"""`model.state`: reading, assigning, saving and loading a program's states."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from mlgraph.api.arguments import as_array
from mlgraph.api.engine import Engine
from mlgraph.api.notices import warn_at_caller
from mlgraph.core.elements import Array, Shape, describe, dtype_of
from mlgraph.core.errors import InputError, MismatchError, did_you_mean
from mlgraph.core.signature import HIDDEN_STATES, RANDOM_POSITION, RANDOM_SEED
from mlgraph.exec.dlpack import as_result
from mlgraph.exec.interrupts import Hold

if TYPE_CHECKING:  # imported on first use, which a warm start does without
    from mlgraph.exec.storage.checkpoint import OpenCheckpoint, SavedTensor

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]
Patterns: TypeAlias = str | Iterable[str]


class Unmatched(NamedTuple):
    missing: list[str]  # the states that the file lacks
    unexpected: list[str]  # the file's names, after any renaming, that are neither states nor slots


class UnknownStateError(InputError, KeyError):
    pass


class State(Mapping[str, Array]):
    """Each value is a NumPy copy. Slots appear once the graph that declares them has been called."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._store = engine, engine.store
        self._declared = [name for name in self._names() if name in engine.store.states]

    def _names(self) -> list[str]:
        own = [name for name, each in self._store.states.items() if not each.declaration.constant]
        return [name for name in (*own, *self._store.held) if name not in HIDDEN_STATES]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __contains__(self, name: object) -> bool:
        stored = self._store.states.get(name)  # type: ignore[call-overload]
        return name in self._store.held or (
            bool(stored) and not stored.declaration.constant and name not in HIDDEN_STATES
        )

    def __getitem__(self, name: str) -> Array:
        with self._engine.serving():
            return as_result(self._value(name).copy())

    def __setitem__(self, name: str, value: Any) -> None:
        with self._engine.serving():
            if not self._takes(name):
                raise self._unknown(name)
            what, stored = f"the value for {name}", self._store.states.get(name)
            array = as_array(value, what, stored.declaration.dtype if stored else None, exact=True)
            if array.ndim:
                self._require_shape(name, array.shape, what)
            place = self._store.place_for(name, dtype_of(array.dtype) or "", array.shape)
            place.assign(array)
            place.fits_any_shape = stored is None and not array.ndim

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every state, slot and the generator's position. The file is replaced whole or not at all.

        Ranks all call this, with one path.
        """
        self._engine.group.together("saving the state", lambda: self._save(path), outlasts_calls=True)

    def _save(self, path: str | os.PathLike[str]) -> None:
        from mlgraph.exec.storage.checkpoint import Checkpoint, write_checkpoint

        engine, group = self._engine, self._engine.group
        with engine.serving():
            states = self._store.states
            generator = [
                int(states[name].on_host()) if name in states else None
                for name in (RANDOM_SEED, RANDOM_POSITION)
            ]
            own = Checkpoint({name: self._value(name) for name in self}, *generator)
            if group.size == 1:
                write_checkpoint(path, own)
            else:
                from mlgraph.api.shared_checkpoints import write_shared

                write_shared(group, path, own, engine.title)

    def export(
        self, path: str | os.PathLike[str], rename: Rename | None = None, ignore: Patterns = ()
    ) -> None:
        """Write the declared states alone, as weights for another library: no slots, and no generator.

        `ignore` leaves out the names that match a pattern, and `rename` takes the rest to the file's.
        """
        from mlgraph.exec.storage.checkpoint import write_weights

        with self._engine.serving():
            ignored = _matching(self._declared, ignore)
            names = _renamed([name for name in self._declared if name not in ignored], rename, "the program")
            if ignored and not names:
                raise InputError(f"ignore={ignore!r} leaves no state to write to {path}")
            write_weights(path, {new: self._value(old) for new, old in names.items()})

    def load(
        self,
        path: str | os.PathLike[str],
        strict: bool = True,
        rename: Rename | None = None,
        ignore: Patterns = (),
    ) -> Unmatched:
        """Assign from a file or an index of shards, or change nothing.

        `rename` takes the file's names to the program's. `ignore` then leaves out, on both sides, those that
        match a pattern. `strict=False` skips any other that only one side has. Ranks all call this.
        """
        activity = f"loading the state{self._engine.title}"
        return self._engine.group.together(activity, lambda: self._load(path, strict, rename, ignore))

    def _load(
        self, path: str | os.PathLike[str], strict: bool, rename: Rename | None, ignore: Patterns
    ) -> Unmatched:
        if self._engine.group.size == 1:
            from mlgraph.exec.storage.checkpoint import open_checkpoint

            opened = open_checkpoint(path)
        else:
            from mlgraph.api.shared_checkpoints import open_shared

            opened = open_shared(self._engine.group, path)
        with self._engine.serving(), opened as checkpoint:
            names = _renamed(checkpoint.tensors, rename, path)
            ignored = _matching([*names, *self._declared], ignore)
            if not checkpoint.is_foreign:  # a slot goes with its state
                slots = names.keys() - self._declared
                ignored |= {name for name in slots if not ignored.isdisjoint(_owners(name))}
            tensors = {new: checkpoint.tensors[old] for new, old in names.items() if new not in ignored}
            wanted = [name for name in self._declared if name not in ignored]
            # mlgraph saves a slot beside its state, and may have done so for a graph of another program.
            owners = () if checkpoint.is_foreign else tensors
            matched = {name: tensor for name, tensor in tensors.items() if self._takes(name, owners)}
            missing = [name for name in wanted if name not in tensors]
            unmatched = Unmatched(missing, [name for name in tensors if name not in matched])
            none_match = bool(tensors and wanted and not matched)
            if none_match or (strict and any(unmatched)):
                raise _mismatch(path, unmatched, none_match)
            for name, tensor in matched.items():
                self._require_shape(name, tensor.file.shape(tensor.name), str(tensor))
            if checkpoint.parts and self._engine.group.rank == 0:
                self._warn_of_unused_parts(path, checkpoint, {names[new]: new for new in matched})
            self._restore(checkpoint, matched)
            return unmatched

    def __repr__(self) -> str:
        return f"<mlgraph state: {_listing(list(self)) or 'empty'}>"

    def _value(self, name: str) -> Array:
        if name not in self:
            raise self._unknown(name)
        if name in self._store.held:
            return self._store.held[name].on_host()
        self._engine.runner.initialise([name])
        return self._store.states[name].on_host()

    def _takes(self, name: str, owners: Collection[str] = ()) -> bool:
        """Whether this names a state, or a slot that may be declared. `owners` may have any slot at all."""
        owner, _, slot = str(name).rpartition(".")
        may_be_slot = slot in self._engine.source.outline.slots or owner in owners
        return name in self or (bool(owner) and may_be_slot and self._takes(owner, owners))

    def _unknown(self, name: str) -> InputError:
        owner, slots = str(name).rpartition(".")[0], sorted(self._engine.source.outline.slots)
        hint = did_you_mean(str(name), self) or f"its states are {_listing(list(self)) or 'none'}"
        if owner in self and slots:
            hint = f"the slots that {owner} may have are {_listing(slots)}"
        return UnknownStateError(f"the program has no state '{name}'", hint=hint)

    def _require_shape(self, name: str, shape: Shape, what: str) -> None:
        if (stored := self._store.states.get(name)) and shape != stored.declaration.shape:
            _, dtype, declared, *_ = stored.declaration
            raise InputError(
                f"{what} is {describe(dtype, shape)}, but the state is {describe(dtype, declared)}"
            )

    def _warn_of_unused_parts(self, path: object, checkpoint: OpenCheckpoint, taken: dict[str, str]) -> None:
        """`taken` has the program's name for each of the file's that is loaded."""
        differing = {name for part in checkpoint.parts for name in (*part.tensors, *part.lacks)}
        lost_slots = differing - checkpoint.tensors.keys()  # which rank 0 never had
        names = [taken[name] for name in differing & taken.keys()]
        names += [name for name in lost_slots if not taken.keys().isdisjoint(_owners(name))]
        subjects = [_listing(sorted(names))] if names else []
        if RANDOM_POSITION in self._store.states and any(x.position is not None for x in checkpoint.parts):
            subjects.append("the generator's position")
        if subjects:
            size, what = self._engine.group.size, " and ".join(subjects)
            takers = "this process takes" if size == 1 else f"these {size} ranks all take"
            warn_at_caller(
                f"{path} was saved by {len(checkpoint.parts)} ranks, which differed in {what}; "
                f"{takers} rank 0's values"
            )

    def _restore(self, checkpoint: OpenCheckpoint, matched: Mapping[str, SavedTensor]) -> None:
        states, generator = self._store.states, {}
        if checkpoint.seed is not None and checkpoint.position is not None and RANDOM_SEED in states:
            generator = {RANDOM_SEED: checkpoint.seed, RANDOM_POSITION: checkpoint.position}
        # A slot that the file lacks starts afresh, as it would in the run that saved the file.
        others = set(self).difference(matched, self._declared)
        stale = [name for name in others if any(owner in matched for owner in _owners(name))]
        if generator and int(states[RANDOM_SEED].on_host()) != checkpoint.seed:
            # A state that the file lacks keeps the draws of the old seed. A const takes those of the new.
            self._engine.runner.initialise(name for name in self._declared if name not in matched)
            declarations = (each.declaration for each in states.values())
            stale += [each.name for each in declarations if each.constant and each.file is None]

        def change() -> None:
            for name, tensor in matched.items():
                self._read(name, tensor)
            for file in {tensor.file for tensor in matched.values()}:
                file.require_unwritten()
            for name in stale:
                self._engine.runner.reset(name)
            for name, number in generator.items():
                states[name].assign(np.array(number))
            if self._engine.group.size > 1:  # once the ranks agree, no signal may undo it on one of them
                final.enter_context(Hold(commits=True).start())
                self._engine.group.conclude()

        with ExitStack() as final:
            self._store.all_or_none(change, [*matched, *generator])

    def _read(self, name: str, saved: SavedTensor) -> None:
        file, tensor = saved
        stored = self._store.place_for(name, dtype_of(file.dtype(tensor)) or "", file.shape(tensor))
        what, dtype = str(saved), stored.declaration.dtype
        file.read_into(tensor, stored.to_overwrite(), lambda block: as_array(block, what, dtype))


def _renamed(names: Iterable[str], rename: Rename | None, where: object) -> dict[str, str]:
    """For each new name, the old one."""
    rename = {} if rename is None else rename
    if not (isinstance(rename, Mapping) or callable(rename)):
        raise InputError(f"rename takes a mapping or a function, not a {type(rename).__name__}")
    renamed: dict[str, str] = {}
    for old in names:
        new: object = rename.get(old, old) if isinstance(rename, Mapping) else rename(old)
        if not isinstance(new, str):
            raise InputError(f"rename gives {new!r} for {old}, which is not a name")
        if new in renamed:
            raise InputError(f"both {renamed[new]} and {old} in {where} would be named {new}")
        renamed[new] = old
    return renamed


def _matching(names: Iterable[str], ignore: Patterns) -> set[str]:
    patterns = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    if not all(isinstance(each, str) for each in patterns):
        raise InputError(f"ignore takes a pattern such as 'cache.*', or a list of them, not {ignore!r}")
    return {name for name in names if any(fnmatchcase(name, each) for each in patterns)}


def _mismatch(path: object, unmatched: Unmatched, none_match: bool) -> InputError:
    sides = zip(("it lacks", "the program has no"), unmatched)
    faults = ", and ".join(f"{what} {_listing(names)}" for what, names in sides if names)
    hint = "no name is on both sides; rename= maps the file's" if none_match else "strict=False skips these"
    return MismatchError(f"{path} does not match the program: {faults}", hint=hint)


def _owners(slot: str) -> Iterator[str]:
    while slot := slot.rpartition(".")[0]:
        yield slot


def _listing(names: list[str]) -> str:
    return ", ".join(names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)
