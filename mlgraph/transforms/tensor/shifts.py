"""What is taken off scores before their exponentials, so that none overflows."""

from __future__ import annotations

import numpy as np

from mlgraph.core.elements import NUMPY_TYPES
from mlgraph.dialects.tensor import Builder
from mlgraph.dialects.types import Value


def lowest_float(dtype: str) -> float:
    return float(np.finfo(NUMPY_TYPES[dtype]).min)


def shift_for(builder: Builder, maximum: Value) -> Value:
    """It is finite for a row that is all -inf, whose exponentials are then 0 and not NaN."""
    return builder.map("maximum", maximum, lowest_float(maximum.type.dtype))
