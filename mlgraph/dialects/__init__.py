"""The dialects. They import only xDSL and NumPy, so any toolchain can embed them.

The names here and in `mlgraph.dialects.tensor` are public. The other modules are not.
"""

from mlgraph.dialects import tensor
from mlgraph.dialects.module import print_module
from mlgraph.dialects.parsing import DIALECTS, load_dialects, parse_module
from mlgraph.dialects.verify import verify_module

__all__ = ["DIALECTS", "load_dialects", "parse_module", "print_module", "tensor", "verify_module"]
