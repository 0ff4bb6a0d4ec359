"""Where everything lies in a model's one block of memory. runtime/library.h has a picture."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import NamedTuple

from mlgraph.core.elements import is_complex, item_size
from mlgraph.core.plan import Binding, Branch, Buffer, Call, Copy, Plan, Repeat, Save, Step, While, walk
from mlgraph.core.signature import SPARSE_PARTS, Dense
from mlgraph.standalone.interface import Function, Interface, Matrix, Tensor
from mlgraph.standalone.weights import Weights

ALIGNMENT = 256
WEIGHTS_AT = ALIGNMENT  # after the `MlgFixed`
# A load waits for a recent store whose address differs only in its page, so the arena is set off from the
# largest state. Right behind it, a loop that goes back and forth between the two was 8% slower.
_PAGE, _STAGGER = 4096, 1024
_MATRIX_PARTS = ("count", "starts", "columns", "t_starts", "t_columns", "t_order", "values", "t_values")


class PartRooms(NamedTuple):
    """The two rooms of one part of a sparse argument."""

    binding: int | None
    at: int
    size: int  # of each


class Block:
    def __init__(self, size: int) -> None:
        self.size = _aligned(size)

    def take(self, size: int) -> int:
        at, self.size = self.size, self.size + _aligned(size)
        return at


class Layout:
    def __init__(self, interface: Interface, weights: Weights) -> None:
        device, plans = interface.target.device, [each.plan for each in interface.functions]
        block = Block(WEIGHTS_AT + weights.size)
        largest = max(weights.states, key=lambda each: prod(each.shape), default=None)
        if largest:
            block.take((WEIGHTS_AT + weights.offsets[largest.name] + _STAGGER - block.size) % _PAGE)
        self.arena_at = block.take(max(plan.undo.logs[device].at for plan in plans))
        self.filled_bytes = self.arena_at if any(plan.bounds for plan in plans) else block.size
        spares = (sum(bytes_of(plan.bindings[number]) for number in plan.undo.states) for plan in plans)
        self.spare_at = block.take(max(spares))
        self.rooms = [Rooms(each, block, weights, device) for each in interface.functions]
        self.bytes = block.size
        self.log_bytes = _aligned(max(plan.undo.logs[device].size for plan in plans))
        steps = (step for plan in plans for each in plan.functions for step in walk(each.steps))
        self.fetched_bytes = max([8, *(each.condition.size for each in steps if isinstance(each, While))])


class Rooms:
    """The memory behind each parameter of one graph's plan, unless a call gives it the caller's."""

    def __init__(self, function: Function, block: Block, weights: Weights, device: str) -> None:
        plan, self._block = function.plan, block
        self.offsets = {
            number: WEIGHTS_AT + weights.offsets[each.name]
            for number, each in enumerate(plan.bindings)
            if each.role == "state"
        }
        self.matrices = [self._parts(each) for each in function.matrices]
        self.staged: list[bool] = []  # for each of the function's tensors
        written_at_risk = _used_while_it_may_fail(plan)
        for tensor in function.tensors:
            is_result = tensor in function.results
            if is_result:
                is_size = any(each.binding == tensor.binding for each in function.result_sizes)
                may_overflow = tensor.is_bounded and not tensor.padded_length
                is_staged = device == "gpu" or is_size or may_overflow or tensor.binding in written_at_risk
            else:
                is_staged = device == "gpu" or _is_read_whole(tensor)
            self.staged.append(is_staged)
            if tensor.binding is not None:
                needs_room = is_staged or is_result or tensor.is_bounded
                self.offsets[tensor.binding] = block.take(
                    bytes_of(plan.bindings[tensor.binding]) * needs_room
                )
        self.sizes = [self._room(each.binding, 8) for each in (*function.sizes, *function.result_sizes)]

    def _room(self, binding: int | None, size: int) -> int:
        if binding is None:
            return self._block.take(size)
        if binding not in self.offsets:
            self.offsets[binding] = self._block.take(size)
        return self.offsets[binding]

    def _parts(self, matrix: Matrix) -> list[PartRooms]:
        """A kernel may read a first element even where there is none."""
        needed = {"count", *SPARSE_PARTS[:3], *matrix.bindings}
        if any(part.startswith("t_") for part in needed):
            needed |= {"t_starts", "t_columns", "t_order"}
        at_most, parts = matrix.type._replace(stored=max(matrix.most, 1)), []
        for name in _MATRIX_PARTS:
            dtype, shape = Dense("i64", ()) if name == "count" else at_most.part(name)
            size, binding = (
                _aligned(prod(shape) * item_size(dtype)) * (name in needed),
                matrix.bindings.get(name),
            )
            parts.append(PartRooms(binding, self._room(binding, 2 * size), size))
        return parts


def bytes_of(binding: Binding) -> int:
    return prod(binding.type.shape) * item_size(binding.type.dtype)


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _is_read_whole(argument: Tensor) -> bool:
    """A complex vector is taken apart before its true length counts."""
    return argument.is_bounded and is_complex(argument.dtype)


def _used_while_it_may_fail(plan: Plan) -> set[int]:
    """The entry's parameters that some step uses, up to the last one that has a check."""

    @cache
    def callee_has_checks(function: int) -> bool:
        return has_checks(plan.functions[function].steps)

    def has_checks(steps: Sequence[Step]) -> bool:
        return any(
            any(buffer.space == "failure" for buffer in _buffers_of(step))
            or (isinstance(step, Call) and callee_has_checks(step.function))
            for step in walk(steps)
        )

    steps = list(plan.functions[-1].steps)
    while steps and not has_checks(steps[-1:]):
        steps.pop()
    return {each.at for step in walk(steps) for each in _buffers_of(step) if each.space == "parameter"}


def _buffers_of(step: Step) -> Sequence[Buffer]:
    """Those that it may write, among others."""
    if isinstance(step, Repeat | While | Branch | Save):
        return ()
    return step[:2] if isinstance(step, Copy) else step.buffers
