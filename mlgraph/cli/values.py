"""The VALUE of NAME=VALUE: a literal, a file, `random`, or a type."""

from __future__ import annotations

import ast
import math
import re
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from mlgraph.api.arguments import MOST_AXES
from mlgraph.core.elements import DTYPES, NUMPY_TYPES, is_complex, is_float, is_half, item_size
from mlgraph.core.errors import InputError, did_you_mean
from mlgraph.core.messages import readable_bytes
from mlgraph.core.signature import Dense, Sparse
from mlgraph.exec.host import memory_bytes
from mlgraph.exec.storage.files import SUFFIXES, read_array

_FILE = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, SUFFIXES))}))(?::(.+))?", re.IGNORECASE | re.DOTALL)
_TYPE = re.compile(r"(sparse\s*)?(\w+?)\s*\[(.*)\]")
_WORDS = MappingProxyType({"inf": math.inf, "nan": math.nan, "true": True, "false": False})
_FORMS = "give a literal such as 3 or [1,2,3], a file ({}), random, or a type such as f32[64,16]"
_STORED_IN_A_ROW = 16  # of a random sparse matrix


class Random(NamedTuple):
    """Random values. With no element type, they have the type of whatever takes them."""

    dtype: str | None = None
    shape: tuple[int | str, ...] = ()
    sparse: bool = False


def parse_value(name: str, text: str, takes_words: bool) -> Any:
    """An array, a matrix, a Python value or a `Random`.

    What has no type `takes_words`, as strings. What has one converts for itself, so it gets a file's digits.
    """
    if text == "random":
        return Random()
    if file := _FILE.fullmatch(text):
        return read_array(file[1], file[2] or "", exact=not takes_words)
    if type_ := _TYPE.fullmatch(text):
        return _random_of_type(f"{name}={text}", type_[2], type_[3], bool(type_[1]))
    try:
        return _literal(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        if takes_words and re.fullmatch(r"[^\W\d][\w-]*", text):
            return text
        if text in DTYPES:
            return Random(text)
        hint = did_you_mean(text, ["random"]) or _FORMS.format(", ".join(SUFFIXES))
        raise InputError(f"cannot read the value of '{name}': {text[:60]}", hint=hint) from None


def is_type(text: str) -> bool:
    return _TYPE.fullmatch(text) is not None


def plain_value(name: str, text: str) -> Any:
    value = parse_value(name, text, takes_words=True)
    if isinstance(value, Random):
        raise InputError(f"the const '{name}' cannot be random", hint="give a literal or a file")
    return value


def random_values(name: str, type_: Dense | Sparse, seed: int, rank: int = 0) -> Any:
    """Floats and complex parts are standard normal. Integers are 0 or 1, to serve as labels and indices."""
    entropy = [seed % 2**64, *name.encode(errors="replace")]
    generator = np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=[rank] if rank else []))
    count = type_.shape[0] * _STORED_IN_A_ROW if isinstance(type_, Sparse) else math.prod(type_.shape)
    if (size := count * item_size(type_.dtype)) > memory_bytes() or max(type_.shape, default=0) >= 2**48:
        raise InputError(f"'{name}' is too large: {type_} takes {readable_bytes(size)}")
    if isinstance(type_, Sparse):
        return _random_matrix(type_, generator)
    dtype = NUMPY_TYPES[type_.dtype]
    if is_complex(type_.dtype):
        return generator.standard_normal((*type_.shape, 2), np.finfo(dtype).dtype).view(dtype)[..., 0]
    if is_float(type_.dtype):
        return generator.standard_normal(type_.shape, _computed(type_.dtype)).astype(dtype, copy=False)
    return generator.integers(0, 2, type_.shape, dtype)


def _computed(dtype: str) -> np.dtype[Any]:
    """NumPy draws no halves, and SciPy holds none."""
    return NUMPY_TYPES["f32" if is_half(dtype) else dtype]


def _random_matrix(type_: Sparse, generator: np.random.Generator) -> Any:
    try:
        from scipy.sparse import csr_array
    except ImportError:
        raise InputError("a random sparse matrix needs SciPy", hint="pip install scipy") from None
    rows, width = type_.shape
    each = min(_STORED_IN_A_ROW, -(-width // 4))
    columns = np.sort(generator.integers(0, max(width, 1), (rows, each))).ravel()
    values = generator.standard_normal(rows * each).astype(_computed(type_.dtype))
    return csr_array((values, columns, np.arange(rows + 1) * each), type_.shape)


def _random_of_type(word: str, dtype: str, sizes: str, sparse: bool) -> Random:
    if dtype not in DTYPES:
        raise InputError(f"in {word}, '{dtype}' is not an element type", hint=f"use {', '.join(DTYPES)}")
    shape = [size.strip() for size in sizes.removesuffix(",").split(",")] if sizes.strip() else []
    for size in shape:
        if not ((size.isdecimal() and len(size) < 19) or size.isidentifier()):
            raise InputError(f"in {word}, '{size}' is not a size")
    if len(shape) > MOST_AXES:
        raise InputError(f"{word[:40]}... has {len(shape)} axes, which is over the limit of {MOST_AXES}")
    if sparse and len(shape) != 2:
        raise InputError(f"in {word}, a sparse matrix must have two axes")
    return Random(dtype, tuple(int(size) if size.isdecimal() else size for size in shape), sparse)


def _literal(node: ast.expr) -> Any:
    """Python's literals for numbers, strings and lists, with `inf` and `nan`."""
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(item) for item in node.elts]
    if isinstance(node, ast.Name) and node.id.lower() in _WORDS:
        return _WORDS[node.id.lower()]
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float | complex | str | None):
        return node.value
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub | ast.UAdd):
        number = _literal(node.operand)
        if isinstance(number, int | float | complex):
            return -number if isinstance(node.op, ast.USub) else number
    if isinstance(node, ast.BinOp):
        return ast.literal_eval(node)  # which takes only a complex number, such as 1+2j
    raise ValueError("not a literal")
