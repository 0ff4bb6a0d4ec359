"""The merge sort on a CPU. Keys are packed into integer words, which `vectors.h` sorts, and then unpacked.

Rows that fit the stack take one kernel. A longer row is cut into parts, which tasks sort. Then each launch
merges runs two by two, with a task for each part of its result, until one run is left.
"""

from __future__ import annotations

from mlgraph.core.elements import C_TYPES, is_float, item_size
from mlgraph.dialects.tensor import ConcatenateOp
from mlgraph.dialects.types import Value
from mlgraph.transforms.implement.sorting.texts import Kernels, rows_and_length, text_of
from mlgraph.transforms.kernel.scheduled import Tasks
from mlgraph.transforms.tensor.rewriter import Rewriter

STACK_BYTES = 1 << 16  # of the words of a row that is sorted whole. It takes twice that
SHARE = 2048  # words that a task sorts at least
ENOUGH_TASKS = 32  # more parts would mean more launches, and more trips through memory


def sort_on_cpu(rewriter: Rewriter, keys: Value, gives_positions: bool) -> Value:
    rows, length = rows_and_length(keys)
    dtype, key_bytes = keys.type.dtype, item_size(keys.type.dtype)
    bits = (length - 1).bit_length() if gives_positions else 0
    word = "i32" if 8 * key_bytes + bits < 32 or (key_bytes == 4 and not gives_positions) else "i64"
    lanes = max(2, min(rewriter.run.options.target.vector_bytes, 64) // item_size(word))
    block = 4 * lanes
    operands = {"keys": keys}
    if gives_positions and key_bytes == 8 and not is_float(dtype):
        operands["ranges"] = _ranges(rewriter, rewriter.reshape(keys, (rows, length)))

    name, packing = ("argsort", "positions.h") if gives_positions else ("sort", "values.h")
    fillings = {
        "NAME": f"mlg_{name}_{dtype}_{word}",
        "KEY_BYTES": key_bytes,
        "KEY": C_TYPES[dtype],
        "IS_FLOAT": int(is_float(dtype)),
        "WORD": word,
        "RANGE": "ranges + 2 * row" if "ranges" in operands else "0",
    }
    preamble = text_of("codes.h"), _vector_sort(word, lanes), text_of(packing, **fillings)
    constants = {"rows": rows, "length": length, "bits": bits, "block": block}
    result = {"out": keys.type.typed("i64") if gives_positions else keys.type}

    if length * item_size(word) <= STACK_BYTES:
        pitch = _power_of_two(max(length, 2)) if length < block else _rounded_up(length, block)
        share = min(rows, max(1, SHARE // pitch))
        fillings["ROOM"] = _rounded_up(share * pitch, block)
        kernels = Kernels(rewriter, name, preamble, fillings, constants)
        return kernels.add("rows.c", Tasks(-(-rows // share)), operands, result, pitch=pitch, share=share)[0]

    part = _power_of_two(max(2 * SHARE, min(length, rows * length // ENOUGH_TASKS)))
    parts = -(-length // part)
    kernels = Kernels(rewriter, name, preamble, fillings, constants | {"part": part, "parts": parts})
    tasks, type_ = Tasks(rows * parts), keys.type.typed(word)
    words, _ = kernels.add("parts.c", tasks, operands, {"words": type_, "spare": type_})
    for level in range((parts - 1).bit_length()):
        (words,) = kernels.add("merge.c", tasks, {"runs": words}, {"words": type_}, run=part << level)
    has_ties = key_bytes == 8 if gives_positions else is_float(dtype)
    operands["words"] = words
    result["spare"] = type_ if gives_positions and has_ties else type_.shaped((1,))
    return kernels.add("unpack.c", tasks, operands, result, has_ties=has_ties)[0]


def _vector_sort(word: str, lanes: int) -> str:
    each_lane = ", ".join(f"f({lane}, n)" for lane in range(lanes))
    return text_of("vectors.h", WORD=word, BYTES=item_size(word), LANES=lanes, EACH_LANE=each_lane)


def _ranges(rewriter: Rewriter, matrix: Value) -> Value:
    """The least and the largest of each row."""
    ends = [rewriter.reduce(matrix, kind, [1]) for kind in ("min", "max")]
    return rewriter.add(ConcatenateOp([rewriter.reshape(each, (each.type.size, 1)) for each in ends], 1))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
