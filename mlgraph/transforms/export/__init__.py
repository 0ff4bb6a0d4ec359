"""Writes a program as StableHLO, the input of XLA and IREE.

    %e = mlg_tensor.map(%x) {fn = "exp"} : f32[4]     =>     %1 = stablehlo.exponential %0 : tensor<4xf32>

It starts from the `optimized` stage, where derivatives and `vmap` are ordinary ops and nothing is placed, so
the text is the same for every device. A composite becomes a call of its decomposition. Where StableHLO's op
of the same name means something else, or leaves a case open, a rule spells our meaning out. Of two forms,
a rule takes the one that both XLA and IREE get right.

| file | job |
|---|---|
| `text.py`, `writer.py` | MLIR's syntax, and tensors whose operators write it |
| `primitives.py` | the rule for each primitive, from the next three rows |
| `elementwise.py`, `exact.py`, `formulas.py` | the elementwise table, and casts |
| `movement.py` | views, updates, gathers and scatters |
| `reductions.py`, `products.py` | all that accumulates, and sorts |
| `control.py` | calls, loops, branches and checks |
| `entry.py` | the signature of `main` |
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from mlgraph.core.elements import Array
from mlgraph.core.errors import CompileError
from mlgraph.core.signature import ANY_COUNT, SPARSE_PARTS, CountNeededError, StateDeclaration
from mlgraph.dialects.base import nested_ops
from mlgraph.dialects.locations import place_of
from mlgraph.dialects.module import Options, entry_of, functions_of, members, stage_of
from mlgraph.dialects.tensor import CallLike, CollectiveOp, CustomOp, FuncOp, StateOp
from mlgraph.transforms.base import Compilation
from mlgraph.transforms.export.control import Program
from mlgraph.transforms.export.entry import arguments_of_call, write_main
from mlgraph.transforms.export.text import string
from mlgraph.transforms.export.writer import Functions
from mlgraph.transforms.pipeline import Added, advance


class Export:
    """A module that can be written, once the values of its constants are known."""

    def __init__(self, module: ModuleOp, options: Options, added: Added | None = None) -> None:
        if (stage := stage_of(module)) not in ("tensor", "optimized", "placed"):
            raise CompileError(f"a module in the {stage} stage has kernels, which StableHLO cannot hold")
        _require_static_results(module)
        parameters = arguments_of_call(module)
        if any(ANY_COUNT in each.shape for each in parameters.values()):
            raise CountNeededError
        # Attention is found for the sake of our own schedules. A consumer looks for it as it was written.
        disabled = (*options.disabled, "fuse-attention")
        Options(disabled=disabled, tape_bytes=options.tape_bytes).record_in(module)
        advance(module, "optimized", Compilation(), added=added)
        # A caller would have to make the transpose of a sparse matrix, so it is spared that if possible.
        sparse = [name.removesuffix(".t_order") for name in parameters if name.endswith(".t_order")]
        unused = {f"{name}.{part}" for name in sparse for part in SPARSE_PARTS} - {*arguments_of_call(module)}
        self._parameters = {name: type_ for name, type_ in parameters.items() if name not in unused}
        self._module, self._program = module, Program(_reached_functions(module))

    @property
    def states(self) -> list[StateDeclaration]:
        """Those that the graph reads, with the constants."""
        reads = entry_of(self._module).read_states
        return [each.declaration for each in members(self._module, StateOp) if each.symbol.data in reads]

    def text(self, constants: Mapping[str, Array]) -> str:
        functions, name = Functions(), entry_of(self._module).symbol.data
        main = write_main(self._module, self._program, functions, self._parameters, constants)
        return "\n".join([f"module @{string(name)} {{", *main, *functions.lines, "}", ""])


def _require_static_results(module: ModuleOp) -> None:
    def vectors(item: Any, name: str) -> Iterator[str]:
        if isinstance(item, dict):
            yield name
        for number, each in enumerate(item) if isinstance(item, list) else ():
            yield from vectors(each, f"{name}.{number}")

    entry = entry_of(module)
    if names := list(vectors(entry.nesting, "result")):
        raise CompileError(
            f"StableHLO needs static shapes, but that of {', '.join(names)} is known only at run time",
            place_of(entry),
            "return a tensor of a fixed size, and beside it a mask or a count",
        )


def _reached_functions(module: ModuleOp) -> dict[str, FuncOp]:
    """Those that can run, each after its callees. It refuses what they hold that cannot be exported."""
    functions, reached = functions_of(module), {entry_of(module).symbol.data}
    for name, function in reversed(functions.items()):
        for op in nested_ops(function.block) if name in reached else ():
            if isinstance(op, CallLike):
                reached.add(op.callee.data)
            elif isinstance(op, CustomOp):
                message = f"the kernel '{op.symbol.data}' is C or CUDA, which StableHLO cannot hold"
                raise CompileError(message, place_of(op), "write it as a graph to export it")
            elif isinstance(op, CollectiveOp):
                message = f"{op.kind.data} between {op.ranks.data} ranks cannot be exported to StableHLO"
                raise CompileError(message, place_of(op), "export the program for one rank")
    return {name: function for name, function in functions.items() if name in reached}
