"""The passes, for toolchains that drive them on their own. The modules in this package are not public."""

from mlgraph.dialects.module import STAGES
from mlgraph.transforms.pipeline import PASSES, Advance

__all__ = ["PASSES", "STAGES", "Advance"]
