"""The C source: a prelude, and for each kernel `void NAME(void **buffers, i64 task)`."""

from __future__ import annotations

from collections.abc import Sequence

from mlgraph.dialects.kernel import KernelOp
from mlgraph.transforms.emit.writer import Writer, prelude_file

_PRELUDE = ("cpu_start.h", "common.h", "cpu_math.h", "cpu_routines.h", "cpu_dots.h", "cpu_convolution.h")
_FOR_CUSTOM_KERNELS = ("math.h", "stdbool.h", "stddef.h", "stdint.h", "stdio.h", "stdlib.h", "string.h")


class _CWriter(Writer):
    language = "c"

    def spelling(self, fn: str, dtype: str, *operands: str) -> str:
        """A choice of flags by `?:` would pack a vector's masks into `int`s. Bit operations leave them be."""
        if (fn, dtype) == ("where", "bool"):
            return "{2} ^ ({0} & ({1} ^ {2}))".format(*operands)
        return super().spelling(fn, dtype, *operands)

    def function(self) -> str:
        name, (task,) = self.kernel.symbol.data, self.kernel.domain
        self._names[task] = "mlg_task"
        # The C compiler trusts `restrict` on parameters alone, hence the two functions.
        with self.braces(
            f"static inline void {name}_task({', '.join([*self.parameters('restrict'), 'i64 mlg_task'])})"
        ):
            self.block(self.kernel.block)
        buffers = [f"buffers[{number}]" for number in range(len(self.kernel.buffers))]
        self.line(
            f"void {name}(void **buffers, i64 task) {{ {name}_task({', '.join([*buffers, 'task'])}); }}"
        )
        return "\n".join(self.lines) + "\n"


def c_source(kernels: Sequence[KernelOp]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The prelude's parts, and the text of each kernel. Any of the kernels compile with the prelude."""
    if not kernels:
        return (), ()
    writers = [_CWriter(kernel) for kernel in kernels]
    functions = tuple(writer.function() for writer in writers)
    custom = any(kernel.custom_name for kernel in kernels)
    includes = [f"#include <{header}>" for header in _FOR_CUSTOM_KERNELS if custom]
    instances = dict.fromkeys(instance for writer in writers for instance in writer.instances)
    return (*includes, *map(prelude_file, _PRELUDE), *instances, ""), functions
