"""Convolution and pooling. Up to three spatial axes go to the library, and the rest to `windows.mlg`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, Literal, NamedTuple

from mlgraph.frontend.importers.onnx.halves import in_f32
from mlgraph.frontend.importers.onnx.node import Flag, Node, Result, Rule, call
from mlgraph.frontend.importers.onnx.operators.reductions import lowest
from mlgraph.frontend.importers.onnx.symbols import Size, at_least_zero, is_natural, product, rounded_up
from mlgraph.frontend.importers.onnx.values import Shaped, Value

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Ints = Sequence[int]


class Window(NamedTuple):
    """Each field has an item for each spatial axis."""

    kernel: list[Size]
    strides: list[int]
    dilations: list[int]
    pads: list[list[Size]]  # before and after
    extended: list[list[Size]]  # the pads, and what more the last window needs under `ceil_mode`
    counts: list[Size]  # of windows

    @classmethod
    def over(
        cls,
        x: Value,
        kernel: Sequence[Size],
        strides: Ints,
        dilations: Ints,
        pads: Ints,
        auto_pad: AutoPad,
        ceil_mode: int = 0,
    ) -> Window:
        rank = x.rank - 2
        window = cls(list(kernel), list(strides or [1] * rank), list(dilations or [1] * rank), [], [], [])
        for axis, (size, length, stride, dilation) in enumerate(zip(x.shape[2:], *window[:3], strict=True)):
            span = (length - 1) * dilation + 1
            pair: list[Size] = [pads[axis], pads[axis + rank]] if pads and auto_pad == "NOTSET" else [0, 0]
            if auto_pad.startswith("SAME"):
                pair = _halves(at_least_zero(span - 1 - (size - 1) % stride), auto_pad == "SAME_UPPER")
            room = size + (pair[0] + pair[1] - span)
            count, behind = room // stride + 1, pair[1]
            if ceil_mode and stride > 1 and auto_pad == "NOTSET":  # no window starts in the padding behind
                count = rounded_up(room, stride) + 1
                count = count - at_least_zero(count - rounded_up(size + pair[0], stride))
                behind = behind + at_least_zero((count - 1) * stride - room)
            window.pads.append(pair)
            window.extended.append([pair[0], behind])
            window.counts.append(count)
        return window

    @property
    def is_symmetric(self) -> bool:
        return all(before == after and is_natural(before) for before, after in self.extended)

    def padded(self, x: object, fill: Any = 0) -> str:
        return _padded(x, self.extended, fill)

    def slid(self, padded: str) -> str:
        return f"sliding({padded}, {self.kernel}, {self.strides}, {self.dilations})"

    def shape(self, batch: Size, channels: Size) -> list[Size | None]:
        return [batch, channels, *(count if isinstance(count, int) else None for count in self.counts)]


def _halves(total: Size, smaller_first: bool) -> list[Size]:
    return [total // 2, total - total // 2][:: 1 if smaller_first else -1]


def _padded(x: object, widths: list[list[Size]], fill: Any = 0) -> str:
    if not any(map(any, widths)):
        return str(x)
    return call("pad", x, [[0, 0], [0, 0], *widths], constant_values=(fill, 0))


def _brief(sizes: Sequence[Size]) -> object:
    return sizes[0] if len(set(sizes)) == 1 else list(sizes)


def convolved(x: str, weight: str, bias: Value | None, window: Window, groups: int) -> str:
    biases = [bias] if bias else []
    if len(window.kernel) > 3:
        slid = window.slid(window.padded(x))
        return call("convolve", slid, weight, *biases, groups=(groups, 1))
    return call(
        f"conv{len(window.kernel)}d",
        x if window.is_symmetric else window.padded(x),
        weight,
        *biases,
        stride=(_brief(window.strides), 1),
        padding=(_brief([before if window.is_symmetric else 0 for before, _ in window.pads]), 0),
        dilation=(_brief(window.dilations), 1),
        groups=(groups, 1),
    )


def conv(
    node: Node,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Result:
    window = Window.over(x, kernel_shape or weight.shape[2:], strides, dilations, pads, auto_pad)
    return Shaped(
        convolved(x.text, weight.text, bias, window, group), window.shape(x.shape[0], weight.shape[0])
    )


def conv_transpose(
    node: Node,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Result:
    rank = x.rank - 2
    kernel = list(kernel_shape or weight.shape[2:])
    strides, dilations = list(strides or [1] * rank), list(dilations or [1] * rank)
    reaches = [(size - 1) * dilation for size, dilation in zip(kernel, dilations)]
    cuts: list[list[Size]] = []  # from each end of all that the input reaches. A negative one adds zeros.
    counts: list[Size] = []
    for axis, (size, stride, reach) in enumerate(zip(x.shape[2:], strides, reaches, strict=True)):
        extra = output_padding[axis] if output_padding else 0
        full = (size - 1) * stride + (reach + extra + 1)
        cut: list[Size] = [pads[axis], pads[axis + rank]] if pads and auto_pad == "NOTSET" else [0, 0]
        if output_shape or auto_pad.startswith("SAME"):
            total = full - output_shape[axis - rank] if output_shape else reach + extra + 1 - stride
            cut = _halves(at_least_zero(total), auto_pad == "SAME_UPPER")
            cut[1] = total - cut[0]
        cuts.append([cut[0], cut[1] - extra])
        counts.append(full - cut[0] - cut[1])
    none: list[list[Size]] = [[0, 0]] * rank
    window = Window(kernel, [1] * rank, dilations, none, none, counts)
    if rank > 3:  # a convolution, with the weights reversed, of the input spread out by the strides
        margins = [[reach - each for each in cut] for reach, cut in zip(reaches, cuts)]
        spread = node.let("spread", f"spread_out({x}, {strides}, {margins})")
        flipped = node.let("weight", call("reversed_weight", weight, groups=(group, 1)))
        text = convolved(spread, flipped, bias, window, group)
    else:
        text = _transposed(x, weight, bias, strides, dilations, cuts, group)
    return Shaped(text, window.shape(x.shape[0], weight.shape[1] * group))


def _transposed(
    x: Value,
    weight: Value,
    bias: Value | None,
    strides: Ints,
    dilations: Ints,
    cuts: list[list[Size]],
    groups: int,
) -> str:
    """The library cuts both ends alike, and can give a little back to the far one. Other cuts follow it."""
    extras = [before - after for before, after in cuts]
    fits = all(
        is_natural(before) and isinstance(extra, int) and 0 <= extra < stride
        for (before, _), extra, stride in zip(cuts, extras, strides)
    )
    text = call(
        f"conv_transpose{len(cuts)}d",
        x,
        weight,
        *[bias] * bool(bias and fits),
        stride=(_brief(strides), 1),
        padding=(_brief([before for before, _ in cuts]) if fits else 0, 0),
        output_padding=(_brief(extras) if fits else 0, 0),
        groups=(groups, 1),
        dilation=(_brief(dilations), 1),
    )
    if fits:
        return text
    text = call("spread_out", text, [1] * len(cuts), [[0 - each for each in cut] for cut in cuts])
    return f"{text} + reshape({bias}, {[-1, *[1] * len(cuts)]})" if bias else text


@in_f32
def deformable_conv(
    node: Node,
    x: Value,
    weight: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Result:
    window = Window.over(x, kernel_shape or weight.shape[2:], strides, dilations, pads, "NOTSET")
    settings = [window.strides, window.dilations, window.pads, group, offset_group]
    text = call("deformed_convolution", x, weight, offsets, bias, mask, *settings)
    return Shaped(text, [x.shape[0], weight.shape[0], *offsets.shape[2:]])


def columns_to_image(
    node: Node,
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Result:
    image, block = node.known(image_shape, "a shape"), node.known(block_shape, "a block")
    ones, margins = [1] * len(image), _paired(pads, len(image))
    text = call("overlapped_blocks", x, image, block, strides or ones, dilations or ones, margins)
    return Shaped(text, [x.shape[0], x.shape[1] // product(block), *image])


def max_unpool(
    node: Node,
    x: Value,
    positions: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Result:
    rank = x.rank - 2
    axes = zip(x.shape[2:], strides or [1] * rank, kernel_shape, _paired(pads, rank), strict=True)
    shape = [*x.shape[:2], *((size - 1) * step + (length - sum(cut)) for size, step, length, cut in axes)]
    if output_shape:
        shape = node.known(output_shape, "a shape")
    return Shaped(call("unpooled_maxima", x, positions, shape), shape)


def _paired(pads: Ints, rank: int) -> list[list[int]]:
    return [[pads[axis], pads[axis + rank]] if pads else [0, 0] for axis in range(rank)]


def _window_axes(x: Value) -> list[int]:
    return list(range(3, 2 * x.rank - 2, 2))


def _library_padding(window: Window) -> list[Size] | None:
    """The margins, if the library's pools take them: alike on both sides, and at most half the kernel."""
    margins = [before for before, _ in window.extended]
    pairs = zip(margins, window.kernel)
    fits = all(
        isinstance(margin, int) and isinstance(size, int) and 2 * margin <= size for margin, size in pairs
    )
    return margins if window.is_symmetric and fits else None


def _library_averages(window: Window) -> bool:
    return len(window.kernel) <= 3 and prod(window.dilations) == 1


def _pooled(kind: str, x: object, window: Window, margins: list[Size] | None, **options: Any) -> str:
    size, name = _brief(window.kernel), f"{kind}_pool{len(window.kernel)}d"
    stride, padding = (_brief(window.strides), size), (_brief(margins or [0]), 0)
    return call(name, x, size, stride=stride, padding=padding, **options)


def _averaged(padded: str, window: Window) -> str:
    if _library_averages(window):
        return _pooled("avg", padded, window, None)
    return call("window_means", padded, window.kernel, window.strides, window.dilations)


def max_pool(
    node: Node,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: Flag = 0,
    strides: Ints = (),
) -> list[Result]:
    window = Window.over(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    padded, shape = window.padded(x, lowest(x.dtype)), window.shape(*x.shape[:2])
    text = f"max({window.slid(padded)}, axis={_window_axes(x)})"
    if x.rank <= 5:
        margins = _library_padding(window)
        dilation = _brief(window.dilations), 1
        text = _pooled("max", x if margins else padded, window, margins, dilation=dilation)
    if not node.wants(1):
        return [Shaped(text, shape)]
    arguments = [window.kernel, window.strides, window.dilations, window.extended, bool(storage_order)]
    maxima = node.let("maxima", text)
    return [Shaped(maxima, shape), Shaped(call("positions_of_maxima", x, maxima, *arguments), shape)]


def average_pool(
    node: Node,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Result:
    window = Window.over(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if count_include_pad and prod(window.dilations) > 1 and window.pads != window.extended:
        # ONNX's reference counts what a window has beyond the padding, and ONNX Runtime does not.
        raise node.refuse("dilations, count_include_pad and a window that ceil_mode lets overhang")
    shape, margins = window.shape(*x.shape[:2]), _library_padding(window)
    if margins and _library_averages(window) and window.pads == window.extended:
        counts_padding = bool(count_include_pad) or not any(margins), True
        return Shaped(_pooled("avg", x, window, margins, count_include_pad=counts_padding), shape)

    text = _averaged(window.padded(x), window)
    counted: list[list[Size]] = window.pads if count_include_pad else [[0, 0]] * (x.rank - 2)
    if counted != window.extended:
        sizes = [size + before + after for size, (before, after) in zip(x.shape[2:], counted)]
        uncounted = [[a - b for a, b in zip(*pairs)] for pairs in zip(window.extended, counted)]
        present = _padded(f"ones({[1, 1, *sizes]}, {x.dtype})", uncounted)
        text += " / " + node.let("share", _averaged(present, window))
    return Shaped(text, shape)


@in_f32
def lp_pool(
    node: Node,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Result:
    window = Window.over(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    means = _averaged(window.padded(f"(abs({x}) ** {p})"), window)
    return Shaped(f"({prod(kernel_shape)} * {means}) ** (1 / {p})", window.shape(*x.shape[:2]))


def _over_space(function: str, x: Value, operand: object) -> str:
    return f"{function}({operand}, axis={list(range(2, x.rank))}, keepdims=True)"


@in_f32
def global_lp_pool(node: Node, x: Value, *, p: int = 2) -> Result:
    return f"{_over_space('sum', x, f'abs({x}) ** {p}')} ** (1 / {p})"


RULES: Mapping[str, Rule] = {
    "AveragePool": average_pool,
    "Col2Im": columns_to_image,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "DeformConv": deformable_conv,
    "GlobalAveragePool": lambda node, x: _over_space("mean", x, x),
    "GlobalLpPool": global_lp_pool,
    "GlobalMaxPool": lambda node, x: _over_space("max", x, x),
    "LpPool": lp_pool,
    "MaxPool": max_pool,
    "MaxUnpool": max_unpool,
}
