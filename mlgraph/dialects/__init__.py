"""The dialects. They import only xDSL and NumPy, so any toolchain can embed them."""

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin

from mlgraph.dialects.buffer import BUFFER
from mlgraph.dialects.gpu import GPU
from mlgraph.dialects.kernel import KERNEL
from mlgraph.dialects.tensor import TENSOR

__all__ = ["BUFFER", "DIALECTS", "GPU", "KERNEL", "TENSOR", "load_dialects"]

DIALECTS = (TENSOR, KERNEL, BUFFER, GPU)


def load_dialects(context: Context) -> Context:
    """Make a context able to parse every stage."""
    for dialect in (Builtin, *DIALECTS):
        context.load_dialect(dialect)
    return context
