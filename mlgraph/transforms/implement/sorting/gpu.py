"""The merge sort on a GPU. Blocks sort tiles, and then each launch merges runs two by two.

Codes travel with their positions, so no launch reads the keys out of order.
"""

from __future__ import annotations

from mlgraph.core.elements import C_TYPES, item_size
from mlgraph.dialects.types import TensorType, Value
from mlgraph.transforms.implement.sorting.texts import Kernels, rows_and_length, text_of
from mlgraph.transforms.kernel.scheduled import Grid
from mlgraph.transforms.tensor.rewriter import Rewriter

LARGEST_TILE, SMALLEST_TILE = 2048, 256  # elements. A thread takes four


def argsort_on_gpu(rewriter: Rewriter, keys: Value) -> Value:
    rows, length = rows_and_length(keys)
    whole = 1 << (length - 1).bit_length()
    tile = min(max(whole, SMALLEST_TILE), LARGEST_TILE)
    pitch = whole if length <= tile else -(-length // tile) * tile
    tiles, merges = -(-rows * pitch // tile), ((length - 1) // tile).bit_length()
    code = "i64" if item_size(keys.type.dtype) == 8 else "i32"
    fillings = {"KEY": C_TYPES[keys.type.dtype], "CODE": code, "TILE": tile}
    constants = {"rows": rows, "length": length, "pitch": pitch, "tiles": tiles}
    kernels = Kernels(rewriter, "argsort", [text_of("codes.h")], fillings, constants)
    grid = Grid.of(min(tiles, 2**31 - 1), tile // 4)

    def results(is_last: bool) -> dict[str, TensorType]:
        if is_last:
            return {"order": keys.type.typed("i64"), "codes": keys.type.typed(code).shaped((1,))}
        return {"order": keys.type.typed("i32"), "codes": keys.type.typed(code)}

    order, codes = kernels.add("tiles.cuh", grid, {"keys": keys}, results(not merges), is_last=not merges)
    for level in range(merges):
        is_last, operands = level == merges - 1, {"runs": codes, "positions": order}
        order, codes = kernels.add(
            "merge.cuh", grid, operands, results(is_last), run=tile << level, is_last=is_last
        )
    return order
