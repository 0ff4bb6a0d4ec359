"""Numbers, as C and CUDA spell them."""

from __future__ import annotations

import numpy as np

from mlgraph.core.elements import ELEMENTS, integer_range, is_float


def literal(number: float, dtype: str) -> str:
    row = ELEMENTS[dtype]
    if not is_float(dtype):
        # C has no negative literals, and the magnitude of the least int or long long would take a wider type.
        is_least = row.size >= 4 and int(number) == integer_range(dtype)[0] < 0
        return f"({int(number) + 1}{row.suffix} - 1)" if is_least else f"{int(number)}{row.suffix}"
    if not np.isfinite(number):
        return "MLG_NAN" if np.isnan(number) else "MLG_INF" if number > 0 else "-MLG_INF"
    return f"{row.numpy.type(number)!s}{row.suffix}"
