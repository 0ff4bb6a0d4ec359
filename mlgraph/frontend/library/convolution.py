"""The convolution primitive and its transpose, for `convolution.mlg` to check the arguments of."""

from __future__ import annotations

from typing import Any

from mlgraph.core.sizes import bound_of, static_shape
from mlgraph.dialects.convolution import Axis, Geometry
from mlgraph.dialects.tensor import ConvolutionOp
from mlgraph.dialects.tensor.movement import resized
from mlgraph.dialects.tensor.transposed_convolution import input_transpose
from mlgraph.dialects.types import Value
from mlgraph.frontend import limits
from mlgraph.frontend.tensors.conversion import as_sizes, as_value
from mlgraph.frontend.tensors.function import Function
from mlgraph.frontend.tensors.promotion import common_dtype
from mlgraph.frontend.tensors.sizes import cut_to, padded
from mlgraph.frontend.tensors.values import Builtin, Tensor


def _operands(function: Function, x: Any, weight: Any) -> tuple[Value, Value, str]:
    dtype = common_dtype([x, weight], function.default_float)
    first, second = (as_value(function, each, "i64" if dtype == "bool" else dtype) for each in (x, weight))
    return first, second, dtype


def _at_bounds(function: Function, x: Value, weight: Value, groups: int, summed: int) -> tuple[Value, Value]:
    """Padding of zeros changes no true element of the result, unless it comes between groups."""
    if groups > 1:
        static_shape((x.type.shape[1], *weight.type.shape[:2]), "the number of channels in groups")
    else:  # the weight's summed axis is as long as the channels, but may have another bound
        weight = cut_to(function, weight, resized(weight.type, summed, x.type.shape[1:2]).shape)
    return padded(function, x), padded(function, weight)


def _check_size(geometry: Geometry) -> None:
    limits.within(max(map(max, geometry.axes)), limits.ELEMENTS, "this size")
    limits.within(geometry.padded_places, limits.ELEMENTS, "the size of one channel with its padding")


def convolve(function: Function, x: Any, weight: Any, groups: int, sizes: Any, *steps: Any) -> Tensor:
    """`sizes` are the result's, and `steps` the strides, the dilations and the padding in front."""
    x, weight, dtype = _operands(function, x, weight)
    shape = x.type.shape[0], weight.type.shape[0], *as_sizes(sizes)
    x, weight = _at_bounds(function, x, weight, groups, summed=1)
    axes = list(map(Axis, x.type.shape[2:], map(bound_of, shape[2:]), weight.type.shape[2:], *steps))
    op = ConvolutionOp(x, weight, axes, groups)
    _check_size(op.geometry)
    return Tensor(function.cast(cut_to(function, function.add(op), shape), dtype))


def convolve_transposed(
    function: Function, x: Any, weight: Any, groups: int, sizes: Any, *steps: Any
) -> Tensor:
    """The transpose of the convolution that takes an input of these sizes to the sizes of `x`."""
    x, weight, dtype = _operands(function, x, weight)
    shape = x.type.shape[0], weight.type.shape[1] * groups, *as_sizes(sizes)
    x, weight = _at_bounds(function, x, weight, groups, summed=0)
    (images, outputs, *positions), (_, channels, *taps) = x.type.shape, weight.type.shape
    axes = list(map(Axis, map(bound_of, shape[2:]), positions, taps, *steps))
    _check_size(geometry := Geometry(images, groups, channels, outputs // groups, axes))
    return Tensor(
        function.cast(cut_to(function, input_transpose(function, x, weight, geometry), shape), dtype)
    )


BUILTINS = (Builtin("_convolve", convolve), Builtin("_convolve_transposed", convolve_transposed))
