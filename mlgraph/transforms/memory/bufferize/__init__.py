"""From values to memory. A value takes over another's buffer only when all of these hold:

1. The buffer may be written: it is no argument or constant, and no enclosing block needs it again.
2. The old value is dead, or its last reader is the kernel that writes the new one and reads each
   element only where, and before, it writes it, or else where it never writes.
3. If the buffer is a state's, nothing that can fail or be interrupted is still to come. Or else the state is
   large and the new value starts as the old one: then `undo` saves what is overwritten.

Otherwise the new value gets a temporary, and a copy is made where one is needed.
"""

from __future__ import annotations

from typing import ClassVar

from xdsl.dialects.builtin import ModuleOp

from mlgraph.dialects.base import erase
from mlgraph.dialects.module import entry_of, functions_of
from mlgraph.transforms.base import Pass, Run
from mlgraph.transforms.memory.bufferize.alternate import alternate_buffers
from mlgraph.transforms.memory.bufferize.schedule import Bufferizer
from mlgraph.transforms.memory.bufferize.undo import save_before_commit


class Bufferize(Pass):
    """Gives each tensor a buffer, and updates states, carries and slices in place where that is safe."""

    name = "mlg-bufferize"
    accepts = ("fused",)
    completes = "buffered"
    switches: ClassVar[dict[str, str]] = {
        "update-in-place": "write a new value over the one that it replaces",
        "undo-updates": "update a large state in place before a check or a loop, and log what it held",
        "alternate-buffers": "run two iterations at a time where one would have to copy what it carries",
    }

    def run(self, module: ModuleOp, run: Run) -> None:
        if run.allows("alternate-buffers"):
            alternate_buffers(module, run)
        bufferizer, entry = Bufferizer(run), entry_of(module)
        functions = functions_of(module).values()
        procedures = [bufferizer.procedure(function, function is entry) for function in functions]
        save_before_commit(procedures, bufferizer.kernels)
        for function in functions:
            erase(function)
        module.body.block.add_ops([*bufferizer.kernels, *procedures])
