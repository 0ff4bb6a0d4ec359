"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from mlgraph.frontend.importers.onnx.halves import in_f32
from mlgraph.frontend.importers.onnx.node import Flag, Node, Result, Rule, axis_of, call
from mlgraph.frontend.importers.onnx.values import Shaped, Value

Stash = Literal[1]  # f32 statistics. Those of an f64 input stay f64.


def _by_channel(vector: object, x: Value) -> str:
    return f"{vector}[:{', None' * (x.rank - 2)}]" if x.rank > 2 else str(vector)


@in_f32
def batch_normalisation(
    node: Node,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Flag = 0,
    spatial: Literal[1] = 1,
) -> list[Result]:
    if len({each.dtype for each in (x, scale, bias, mean, variance)}) > 1:
        raise node.refuse("mixed element types")
    node.untrained(mean, variance)
    centre, spread = mean.text, variance.text
    running: list[Result] = []
    if training_mode:
        axes = [0, *range(2, x.rank)]
        centre, spread = node.let("mean", f"mean({x}, {axes})"), node.let("var", f"var({x}, {axes})")
        running = [
            f"{momentum} * {a} + (1 - {momentum}) * {b}" for a, b in [(mean, centre), (variance, spread)]
        ]
    gain = node.let("gain", f"{scale} * rsqrt({spread} + {epsilon})")
    return [f"({x} - {_by_channel(centre, x)}) * {_by_channel(gain, x)} + {_by_channel(bias, x)}", *running]


def _normalised(x: Value, axis: int, epsilon: float) -> str:
    """Over all the axes from this one on."""
    if axis == x.rank - 1:
        return call("layer_norm", x, eps=(epsilon, 1e-5))
    rows = f"reshape({x}, {x}.shape[:{axis}] + [prod({x}.shape[{axis}:])])"
    return f"reshape({call('layer_norm', rows, eps=(epsilon, 1e-5))}, {x}.shape)"


@in_f32
def layer_normalisation(
    node: Node,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Stash = 1,
) -> list[Result]:
    axis = axis_of(axis, x.rank)
    over = f"{x}, {list(range(axis, x.rank))}, keepdims=True"
    return [
        f"{_normalised(x, axis, epsilon)} * {scale}" + (f" + {bias}" if bias else ""),
        f"cast(mean({over}), f32)",
        f"cast(rsqrt(var({over}) + {epsilon}), f32)",
    ]


@in_f32
def rms_normalisation(
    node: Node, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Stash = 1
) -> Result:
    text = f"rms_norm({x}, {x}.shape[{axis}:], eps={epsilon})"
    return f"{text if x.dtype == scale.dtype else f'cast({text}, {scale.dtype})'} * {scale}"


@in_f32
def instance_normalisation(
    node: Node, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Result:
    return f"{_normalised(x, 2, epsilon)} * {_by_channel(scale, x)} + {_by_channel(bias, x)}"


@in_f32
def lp_normalisation(node: Node, x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Result:
    total = f"sum({'abs' if p == 1 else 'square'}({x}), {axis}, keepdims=True)"
    norm = node.let("norm", total if p == 1 else f"sqrt({total})")
    return f"where({norm} == 0, 0, {x} / {norm})"


@in_f32
def local_response(
    node: Node, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Result:
    widths = [[0, 0], [(size - 1) // 2, size // 2], *[[0, 0]] * (x.rank - 2)]
    squares = node.let("squares", f"pad(square({x}), {widths})")
    total = " + ".join(f"{squares}[:, {n}:{x.shape[1] + n}]" for n in range(size))
    return Shaped(f"{x} / ({bias} + {alpha} / {size} * ({total})) ** {beta}", x.shape)


RULES: Mapping[str, Rule] = {
    "BatchNormalization": batch_normalisation,
    "InstanceNormalization": instance_normalisation,
    "LRN": local_response,
    "LayerNormalization": layer_normalisation,
    "LpNormalization": lp_normalisation,
    "RMSNormalization": rms_normalisation,
}
