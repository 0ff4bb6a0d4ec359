"""The CPU's schedule for a Fourier transform along one axis.

A tensor is taken as [sheets, n, columns], and each vector lane transforms a line of its own. A *pass* loads
some lines into a buffer on the stack, runs a stage for each factor of their length, and stores them.

A line that is too long for the stack, or one of too few to fill the lanes, is folded into a matrix. One pass
transforms its columns and stores them turned and transposed, which leaves shorter lines to transform.

An even number of reals is transformed as half as many pairs, and then *untangled*.

What is declined goes to the decomposition, which comes back here with one axis, with complex numbers in place
of an odd number of reals, and with a smooth length in place of one with a large prime factor.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from math import log2, prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlgraph.core.elements import Array, Shape, as_pairs, item_size
from mlgraph.core.roots import roots_of_unity
from mlgraph.dialects.tensor import CompositeOp
from mlgraph.dialects.types import TensorType, Value
from mlgraph.transforms.implement.implementation import Implementation
from mlgraph.transforms.kernel.scheduled import Source, Tasks, kernel_from_text
from mlgraph.transforms.tensor.rewriter import Rewriter

KINDS = ("fft", "rfft", "irfft")
UNROLLED_RADICES = (8, 4, 2, 3, 5, 7)
LARGEST_RADIX = 127  # a stage costs as much as its radix, so beyond this Bluestein's way is faster
LONGEST_LINE = 2048  # in one pass: 256 kB of stack with vectors of 64 bytes
LONGEST_LONE_LINE = 256  # that is not worth a second pass to fill the lanes
TASK_POINTS = 8192
LONGEST_FUSED, MOST_FUSED_POINTS = 16, 64  # for less, a launch costs more than a product with a matrix


class _Side(NamedTuple):
    """`mlg_fft_side`."""

    pairs: int
    step: int
    is_real: bool = False

    def spelled(self) -> str:
        return f"&(mlg_fft_side){{{self.pairs}, {self.step}, {self.is_real:d}}}"


def signal_shape(op: CompositeOp) -> Shape:
    """The shape that the `axes` of a transform refer to, with their whole lengths."""
    (x,), kind = op.inputs, op.symbol.data
    shape: Shape = (op.value if kind == "irfft" else x).type.shape
    return shape[:-1] if kind == "fft" else shape


def transform_in_lanes(rewriter: Rewriter, op: CompositeOp) -> Value | None:
    (x,), kind, settings = op.inputs, op.symbol.data, op.settings
    if x.type.device == "gpu" or len(settings["axes"]) > 1:
        return None
    (axis,), shape = settings["axes"], signal_shape(op)
    n, columns = shape[axis], prod(shape[axis:][1:])
    is_tiny = n <= LONGEST_FUSED and prod(shape) <= MOST_FUSED_POINTS
    if n <= 2 or is_tiny or (kind != "fft" and n % 2) or max(_radices(n)) > LARGEST_RADIX:
        return None
    passes = _Passes(rewriter, kind, x.type, settings.get("sign", 1 if kind == "irfft" else -1))
    if kind == "fft":
        y = passes.complex(x, n, columns, settings["scale"])
    else:
        y = (passes.from_reals if kind == "rfft" else passes.to_reals)(x, n // 2, columns, settings["scale"])
    return rewriter.reshape(y, op.value.type.shape)


class _Passes:
    """Builds the kernels of one transform. `n` always counts pairs."""

    def __init__(self, rewriter: Rewriter, name: str, like: TensorType, sign: int) -> None:
        self._rewriter, self._name, self._like, self._sign = rewriter, name, like, sign
        self._lanes = rewriter.run.options.target.vector_bytes // item_size(like.dtype)

    def complex(self, x: Value, n: int, columns: int, scale: float) -> Value:
        first = self._first_length(n, x.type.size // (2 * n))
        if first == n:
            return self._pass(x, _Side(n, columns), _Side(n, columns), scale)
        rest, (turns, bits) = n // first, _roots_in_two_levels(n, self._sign)
        twiddle = f"NAMED(twiddle)(line, {first}, order, turns, {bits}, first, {columns}, {rest});"
        sides = _Side(first, rest * columns), _Side(first, columns)
        x = self._pass(x, *sides, 1, after=twiddle, turns=self._constant(turns, "f64"))
        return self.complex(x, rest, first * columns, scale)

    def from_reals(self, x: Value, n: int, columns: int, scale: float) -> Value:
        sheets = x.type.size // (2 * n * columns)
        if self._first_length(n, sheets * columns) == n:
            sides = _Side(n, columns, is_real=True), _Side(n + 1, columns)
            untangle = f"NAMED(untangle)(line, {n}, order, turns);"
            return self._pass(x, *sides, scale / 2, after=untangle, turns=self._untangling_turns(n))
        pairs = self._rewriter.swap_last(self._rewriter.reshape(x, (sheets * n, 2, columns)))
        return self._untangle_long(self.complex(pairs, n, columns, scale / 2), sheets, n, columns)

    def to_reals(self, x: Value, n: int, columns: int, scale: float) -> Value:
        sheets = x.type.size // (2 * (n + 1) * columns)
        if self._first_length(n, sheets * columns) == n:
            sides = _Side(n + 1, columns), _Side(n, columns, is_real=True)
            untangle = f"NAMED(untangle)(line, {n}, 0, turns);"
            return self._pass(x, *sides, scale, before=untangle, turns=self._untangling_turns(n))
        pairs = self.complex(self._untangle_long(x, sheets, n, columns), n, columns, scale)
        return self._rewriter.swap_last(self._rewriter.reshape(pairs, (sheets * n, columns, 2)))

    def _first_length(self, n: int, lines: int) -> int:
        """What the first pass takes of a length. The passes should be few, and about equal."""
        if n <= (LONGEST_LINE if 2 * lines > self._lanes else LONGEST_LONE_LINE):
            return n
        passes = max(2, np.ceil(log2(n) / log2(LONGEST_LINE)))
        divisors = [each for each in range(2, LONGEST_LINE + 1) if n % each == 0 and each < n]
        return min(divisors, key=lambda each: abs(log2(each) - log2(n) / passes))

    def _pass(
        self, x: Value, source: _Side, target: _Side, scale: float, before: str = "", after: str = "",
        turns: Value | None = None,
    ) -> Value:  # fmt: skip
        n, lines, lanes = min(source.pairs, target.pairs), x.type.size // (2 * source.pairs), self._lanes
        share = lanes * max(1, TASK_POINTS // (n * lanes))
        radices, stages = _radices(n), []
        for number, radix in enumerate(radices):
            routine = f"radix_{radix if radix in UNROLLED_RADICES else 'odd'}"
            stages.append(f"NAMED({routine})(line, {n}, {prod(radices[number + 1 :])}, {radix}, roots);")
        text = f"""
            NAMED(pair) line[{n + 1}] MLG_ALIGNED;
            for (i64 first = mlg_task * {share}; first < {lines} && first < (mlg_task + 1) * {share};
                 first += {lanes}) {{
                const int live = {lines} - first < {lanes} ? {lines} - first : {lanes};
                NAMED(load)(line, x, {source.spelled()}, first, live);
                {" ".join([before, *stages, after]).strip()}
                NAMED(store)(line, order, {scale!r}, y, {target.spelled()}, first, live);
            }}"""
        operands = {
            "x": x,
            "roots": self._constant(_roots(np.arange(n), n, -1), x.type.dtype),
            "order": self._constant(_order(radices, self._sign), "i32"),
        } | ({"turns": turns} if turns else {})
        operations = round(5 * lines * n * log2(n))
        return self._kernel(text, operands, 2 * lines * target.pairs, -(-lines // share), operations)

    def _untangling_turns(self, n: int) -> Value:
        """The roots of 2n, a quarter turn further on."""
        return self._constant(_roots(2 * np.arange(n // 2 + 1) + n, 4 * n, self._sign), self._like.dtype)

    def _untangle_long(self, x: Value, sheets: int, n: int, columns: int) -> Value:
        (turns, bits), terms = _roots_in_two_levels(2 * n, self._sign), n // 2 + 1
        share = max(1, TASK_POINTS // columns)
        parts, size = -(-terms // share), 2 * columns * (n + (self._sign < 0))
        text = f"""
            const i64 sheet = mlg_task / {parts}, start = mlg_task % {parts} * {share};
            NAMED(untangle_long)(x + sheet * {x.type.size // sheets}, y + sheet * {size}, {n}, {columns},
                {self._sign}, turns, {bits}, start, start + {share} < {terms} ? start + {share} : {terms});"""
        operands = {"x": x, "turns": self._constant(turns, "f64")}
        return self._kernel(text, operands, sheets * size, sheets * parts, 4 * sheets * size)

    def _kernel(
        self, text: str, operands: Mapping[str, Value], size: int, tasks: int, operations: int
    ) -> Value:
        dtype, result = self._like.dtype, self._like.shaped((size,))
        text = _named(re.sub(r"\n {12}", "\n", text).strip(), dtype)
        source = Source(text, [*operands, "y"], file="fourier", preamble=_preamble(dtype, self._lanes))
        inputs = list(operands.values())
        return self._rewriter.add(
            kernel_from_text(self._name, "fourier", inputs, [result], source, Tasks(tasks), operations)
        )

    def _constant(self, values: Array, dtype: str) -> Value:
        return self._rewriter.full(TensorType.of(dtype, values.shape, self._like.device), values)


def _radices(n: int) -> list[int]:
    """Factors of n. One beyond LARGEST_RADIX need not be prime."""
    found = []
    for radix in (8, 4, 2, *range(3, LARGEST_RADIX + 1, 2)):
        while n % radix == 0 and (radix != 8 or n % 16 or n % 32 == 0):  # 4 * 4 is faster than 8 * 2
            found.append(radix)
            n //= radix
    return [*found, n] if n > 1 else found


def _order(radices: Sequence[int], sign: int) -> Array:
    """Where the stages leave each term, and then a spare place. With the sign 1, term k is their term -k."""
    n = prod(radices)
    places = np.arange(n).reshape(radices).transpose().ravel()
    return np.append(places[-sign * np.arange(n)], n)


def _roots(k: Array, n: int, sign: int) -> Array:
    return as_pairs(roots_of_unity(sign * k, n))


def _roots_in_two_levels(n: int, sign: int) -> tuple[Array, int]:
    """The table for `mlg_fft_root`, and its `bits`."""
    bits = n.bit_length() // 2
    fine, coarse = _roots(np.arange(1 << bits), n, sign), _roots(np.arange(0, n, 1 << bits), n, sign)
    return np.concatenate([fine - [1, 0], coarse]), bits


def _named(text: str, dtype: str) -> str:
    return re.sub(r"NAMED\((\w+)\)", rf"mlg_fft_{dtype}_\1", text)


def _preamble(dtype: str, lanes: int) -> list[str]:
    zipped = [lane + side for lane in range(lanes) for side in (0, lanes)]
    shuffles = {
        "ZIP_LOW": zipped[:lanes],
        "ZIP_HIGH": zipped[lanes:],
        "EVENS": range(0, 2 * lanes, 2),
        "ODDS": range(1, 2 * lanes, 2),
    }
    macros = {"REAL": dtype, "LANES": lanes, "LARGEST_RADIX": LARGEST_RADIX}
    macros["NAMED(name)"] = f"mlg_fft_{dtype}_##name"
    for name, picks in shuffles.items():
        macros[f"{name}(a, b)"] = (
            f"MLG_FFT_SHUFFLE(i{8 * item_size(dtype)}, a, b, {', '.join(map(str, picks))})"
        )
    layout, routines = (
        Path(__file__).with_name(name).read_text(encoding="utf-8")
        for name in ("fourier_layout.h", "fourier.h")
    )
    lines = [f"#define {name} {value}" for name, value in macros.items()]
    lines += routines, *(f"#undef {name.partition('(')[0]}" for name in macros)
    return [layout, "\n".join(lines)]


IMPLEMENTATIONS = tuple(
    Implementation(
        "fft-in-lanes", "give each line of a Fourier transform a vector lane", kind, transform_in_lanes
    )
    for kind in KINDS
)
