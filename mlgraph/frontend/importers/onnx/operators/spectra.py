"""Fourier transforms. ONNX keeps the parts of a complex number, or a real one alone, along a last axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mlgraph.frontend.importers.onnx.halves import in_f32
from mlgraph.frontend.importers.onnx.node import Flag, Node, Result, Rule, axis_of
from mlgraph.frontend.importers.onnx.values import Shaped, Value


def _signal(node: Node, x: Value, allowed: Sequence[int]) -> str:
    (parts,) = node.fixed(x.shape[-1:], "last axis")
    if parts not in allowed:
        raise node.refuse(f"a last axis of {parts}")
    return f"{x}[..., 0]" if parts == 1 else f"complex({x}[..., 0], {x}[..., 1])"


def _parts(node: Node, text: str) -> str:
    spectra = node.let("spectra", text)
    return f"stack([real({spectra}), imag({spectra})], -1)"


def dft(
    node: Node,
    x: Value,
    given_length: Value | None = None,
    given_axis: Value | None = None,
    *,
    axis: int | None = None,
    inverse: Flag = 0,
    onesided: Flag = 0,
) -> Result:
    """In `f64`, since ONNX asks that a term which is 0 come out below 1e-7, however large the others are."""
    if inverse and not onesided and x.dtype == "f32":  # ONNX's tests of it expect NumPy's own rounding errors
        raise node.refuse("inverse = 1 and onesided = 0 in float")
    if given_axis:
        (axis,) = node.numbers(given_axis, "an axis")
    axis = axis_of(axis if axis is not None else 1 if node.version < 20 else -2, x.rank)
    if axis == x.rank - 1:
        raise node.refuse("the axis of the parts")
    gives_reals = inverse and onesided
    length = 2 * (x.shape[axis] - 1) if gives_reals else x.shape[axis]
    if given_length:
        (length,) = node.known(given_length, "a length")
    wide = replace(x, text=node.let("wide", f"cast({x}, f64)"))
    signal = _signal(node, wide, [1] if onesided and not inverse else [1, 2])
    text = f"{'i' * inverse}{'r' * onesided}fft({signal}, {length}, {axis})"
    count = length // 2 + 1 if onesided and not inverse else length
    shape = [*x.shape[:axis], count, *x.shape[axis + 1 : -1], 1 if gives_reals else 2]
    text = f"{text}[..., None]" if gives_reals else _parts(node, text)
    return Shaped(f"cast({text}, {x.dtype})", shape)


@in_f32
def stft(
    node: Node,
    x: Value,
    given_step: Value,
    window: Value | None = None,
    given_length: Value | None = None,
    *,
    onesided: Flag = 1,
) -> Result:
    (step,), length = node.known(given_step, "a step"), window.shape[0] if window else x.shape[1]
    if given_length:
        (length,) = node.known(given_length, "a frame length")
    signal = _signal(node, x, [1] if onesided else [1, 2])
    count = (x.shape[1] - length) // step + 1
    positions = f"arange({count})[:, None] * {step} + arange({length})"
    frames = f"take({signal}, {positions}, 1)"
    if window:
        node.untrained(window)
        frames += f" * {window}"
    shape = [x.shape[0], count, length // 2 + 1 if onesided else length, 2]
    return Shaped(_parts(node, f"{'r' * onesided}fft({frames})"), shape)


def mel_weights(node: Node, *settings: Value, output_datatype: int = 1) -> Result:
    """A triangle for each band. Their corners are evenly spaced in mels, and then fall to whole bins."""
    bands, length, rate, lowest, highest = (node.numbers(each, "a setting")[0] for each in settings)
    logarithms = np.linspace(np.log1p(lowest / 700), np.log1p(highest / 700), bands + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(logarithms) // rate
    left, peak, right, bins = corners[:-2], corners[1:-1], corners[2:], np.arange(length // 2 + 1)[:, None]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return np.where(bins == peak, 1.0, np.maximum(slopes, 0))


RULES: Mapping[str, Rule] = {"DFT": dft, "MelWeightMatrix": mel_weights, "STFT": stft}
