"""Spectrograms. ONNX keeps the two parts of a complex number, or a real one alone, along a last axis."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from mlgraph.frontend.importers.onnx.halves import in_f32
from mlgraph.frontend.importers.onnx.node import Flag, Node, Result, Rule
from mlgraph.frontend.importers.onnx.values import Shaped, Value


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
    (parts,) = node.fixed(x.shape[-1:], "last axis")
    if parts != 1 and (parts != 2 or onesided):
        raise node.refuse(f"a last axis of {parts}")
    signal = f"{x}[..., 0]" if parts == 1 else f"complex({x}[..., 0], {x}[..., 1])"
    count = (x.shape[1] - length) // step + 1
    positions = f"arange({count})[:, None] * {step} + arange({length})"
    frames = f"take({signal}, {positions}, 1)"
    if window:
        node.untrained(window)
        frames += f" * {window}"
    shape = [x.shape[0], count, length // 2 + 1 if onesided else length, 2]
    spectra = node.let("spectra", f"{'r' * onesided}fft({frames})")
    return Shaped(f"stack([real({spectra}), imag({spectra})], -1)", shape)


def mel_weights(node: Node, *settings: Value, output_datatype: int = 1) -> Result:
    """A triangle for each band. Their corners are evenly spaced in mels, and then fall to whole bins."""
    bands, length, rate, lowest, highest = (node.numbers(each, "a setting")[0] for each in settings)
    logarithms = np.linspace(np.log1p(lowest / 700), np.log1p(highest / 700), bands + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(logarithms) // rate
    left, peak, right, bins = corners[:-2], corners[1:-1], corners[2:], np.arange(length // 2 + 1)[:, None]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return np.where(bins == peak, 1.0, np.maximum(slopes, 0))


RULES: Mapping[str, Rule] = {"MelWeightMatrix": mel_weights, "STFT": stft}
