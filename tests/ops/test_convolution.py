"""What a convolution stores and compiles, and each way in which the CPU tiles one."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from op_meanings import convolution, transposed_convolution

import mlgraph
from mlgraph.core.signature import Dense
from mlgraph.core.target import Target
from mlgraph.dialects.convolution import Axis, Geometry
from mlgraph.transforms.lower.cpu.convolution.tiling import choose_tiling

WIDE = Target(vector_bytes=64, vector_registers=32)


def integers(*shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(-2, 3, shape).astype("f") for shape in shapes]


def gradients_of(layer, device):
    return mlgraph.loads(f"graph f(x, w) {{ y = {layer}; return grad(sum(y * y), [x, w]) }}", device).f


def plan(graph, *shapes):
    return graph.explain(*(Dense("f32", each) for each in shapes)).to_dict()


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("layer", "shapes", "megabytes"),
    [
        ("conv2d(x, w, padding=1)", [(32, 64, 56, 56), (64, 64, 3, 3)], 30),
        ("conv2d(x, w, padding=3, groups=96)", [(16, 96, 28, 28), (96, 1, 7, 7)], 6),
        ("conv1d(x, w)", [(4, 1, 16000), (8, 1, 256)], 5),
        ("conv3d(x, w, dilation=2)", [(1, 8, 36, 36, 36), (8, 8, 3, 3, 3)], 5),
    ],
)
def test_a_layer_stores_little_but_its_result(target, layer, shapes, megabytes):
    assert plan(gradients_of(layer, target), *shapes)["arena_bytes"] < megabytes * 1e6


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_the_kernels_do_not_multiply_with_the_filter_or_the_stride(target):
    def kernels(taps, stride):
        graph = gradients_of(f"conv1d(x, w, stride={stride}, padding=1)", target)
        return len(plan(graph, (2, 4, 20_000), (8, 4, taps))["kernels"])

    assert max(kernels(1001, 1), kernels(1001, 160), kernels(5, 3)) <= 14


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_the_work_around_a_layer_shares_its_kernel(target):
    text = """graph f(x, w, b) {
        return relu(conv1d(pad(2 * x + 1, [[0, 0], [0, 0], [2, 0]]), w, b) + x)
    }"""
    facts = plan(mlgraph.loads(text, target).f, (16, 32, 4000), (32, 32, 3), (32,))
    assert (facts["launches"], facts["arena_bytes"]) == (1, 0)


def test_an_update_follows_its_gradient_in_one_kernel():
    text = "graph f(x, w, g) { return w - 0.1 * vjp(conv2d(x, w, padding=1), w, g) }"
    images = 4, 256, 7, 7
    assert plan(mlgraph.loads(text, "cpu").f, images, (256, 256, 3, 3), images)["launches"] == 1


def test_a_filter_as_large_as_the_image_costs_no_more_going_back():
    shapes = (4, 8, 70, 70), (8, 8, 64, 64)
    forward = 2 * 4 * 8 * 8 * 7 * 7 * 64 * 64
    kernels = plan(gradients_of("conv2d(x, w)", "cpu"), *shapes)["kernels"]
    assert sum(each["operations"] for each in kernels) < 4 * forward


def test_each_kind_of_tiling_gives_the_same_sums_on_any_number_of_threads():
    layer, depthwise = Axis(7, 7, 3, padding=1), Axis(20, 20, 3, padding=1)
    kinds = [
        choose_tiling(Geometry(*counts, [axis] * 2), WIDE, "f32")
        for counts, axis in (
            ((1, 1, 64, 64), layer),
            ((64, 1, 8, 64), layer.swapped),
            ((1, 8, 4, 1), depthwise.swapped),
        )
    ]
    assert [(x.vectors, x.strays) for x in kinds] == [("positions", 1), ("outputs", 0), ("taps", 0)]
    text = """graph f(x, w, a, b) {
        dense, depthwise = conv2d(x, w, padding=1), conv2d(a, b, padding=1, groups=8)
        return conv2d(x[:1], w, padding=1), vjp(dense, w, x), vjp(depthwise, b, a)
    }"""
    x, w, a, b = arguments = integers((8, 64, 7, 7), (64, 64, 3, 3), (4, 8, 20, 20), (8, 1, 3, 3))
    expected = [
        convolution(2, x[:1], w, padding=1),
        convolution(2, x.swapaxes(0, 1), x.swapaxes(0, 1), padding=1).swapaxes(0, 1),
        convolution(
            2, a.swapaxes(0, 1).reshape(1, 32, 20, 20), a.swapaxes(0, 1), padding=1, groups=8
        ).reshape(b.shape),
    ]
    one, three = (mlgraph.loads(text, "cpu", threads=count).f for count in (1, 3))
    for ours, theirs in zip(three(*arguments), expected):
        assert_array_equal(ours, theirs)
    rough = [each / 7 for each in arguments]
    for first, second in zip(one(*rough), three(*rough)):
        assert_array_equal(first, second)


def test_the_cores_change_the_tasks_and_not_the_order_of_a_sum():
    geometry = Geometry(1, 1, 512, 512, [Axis(7, 7, 3, padding=1)] * 2)
    few, many = (choose_tiling(geometry, WIDE._replace(cores=count), "f32") for count in (2, 16))
    assert few.tasks < many.tasks
    assert (vars(few.patch), few.strays, few.vectors) == (vars(many.patch), many.strays, many.vectors)


def test_a_strided_transpose_keeps_a_nan_to_its_window(loads):
    x, w = integers((1, 4, 30, 30), (4, 2, 3, 3))
    x[0, 1, 4, 5] = np.nan
    got = loads("graph f(x, w) { return conv_transpose2d(x, w, stride=2) }").f(x, w)
    assert np.isnan(got).sum() == 2 * 9
    assert_array_equal(got, transposed_convolution(2, x, w, stride=2))


def test_the_unfolded_form_can_be_asked_for():
    text, shapes = "graph f(x, w) { return conv2d(x, w) }", ((8, 16, 30, 30), (16, 16, 3, 3))
    direct, unfolded = (mlgraph.loads(text, "cpu", disable=each).f for each in ([], ["direct-convolutions"]))
    assert [each["kind"] for each in plan(direct, *shapes)["kernels"]] == ["convolution"]
    assert plan(unfolded, *shapes)["arena_bytes"] > 4 * 8 * 16 * 9 * 28 * 28 - 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("conv1d(ones([1, 2, 3]), ones([1, 2, 4]))", "does not fit"),
        ("conv1d(ones([1, 2, 3]), ones([1, 2, 2]), stride=[1, 1])", "one for each"),
        ("conv3d(ones([2, 3, 3]), ones([1, 2, 2, 2, 2]))", "cannot convolve"),
        ("conv_transpose2d(ones([1, 2, 3, 3]), ones([3, 2, 2, 2]))", "the channels of"),
        ("conv_transpose1d(ones([1, 2, 3]), ones([2, 2, 2]), output_padding=1)", "output padding"),
        ("conv_transpose1d(ones([1, 2, 3]), ones([2, 2, 2]), padding=2)", "leaves nothing"),
        ("conv_transpose1d(ones([1, 2, 3]), ones([2, 3, 2]), ones([2]))", "the bias"),
        ("conv2d(ones([1, 3, 3]), ones([1, 1, 3, 3]), padding=2**40, dilation=2**40)", "over the limit"),
        ("conv_transpose1d(ones([2, 3]), ones([2, 1, 3]), padding=2**64, dilation=2**64)", "over the limit"),
    ],
)
def test_a_layer_that_does_not_fit_is_refused(call, message):
    with pytest.raises(mlgraph.CompileError, match=message):
        mlgraph.loads(f"graph f() {{ return {call} }}", "reference").f()


CHANNELS_LAST = """
graph layer(x, w) { return transpose(conv2d(transpose(x, [0, 3, 1, 2]), w), [0, 2, 3, 1]) }
graph f(x, w, b) {
    h = layer(x, w)
    for n in [1, 2] {
        z = layer(pad(h, [[0, 0], [1, 1], [1, 1], [0, 0]]), w * n) + b
        h = relu(h + (z - mean(z, [0, 1, 2])))
    }
    h = layer(concatenate([h, -h], -1), concatenate([w, w * w], 1))
    return grad(sum(h[:, 0, 0] ** 2), [w, b])
}"""


def test_a_network_with_its_channels_last_is_not_transposed_between_layers():
    x, w, b = (each / 8 for each in integers((2, 12, 13, 8), (8, 8, 3, 3), (8,)))
    chosen, written = (mlgraph.loads(CHANNELS_LAST, "cpu", disable=x).f for x in ([], ["choose-layouts"]))

    def transposes(graph):
        return len(
            re.findall(r"order = \[0, (?:3, 1, 2|2, 3, 1)\]\} : f32\[2,", graph.emit("optimized", x, w, b))
        )

    assert transposes(chosen) == 3 and transposes(written) > 12  # in, out, and the gradient's way in
    for ours, theirs in zip(chosen(x, w, b), mlgraph.loads(CHANNELS_LAST, "reference").f(x, w, b)):
        assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def test_a_filter_as_wide_as_its_input_costs_no_more_going_back():
    kernels = plan(gradients_of("conv2d(x, w)", "cpu"), (32, 1, 100, 300), (100, 1, 5, 300))["kernels"]
    assert sum(each["operations"] for each in kernels) < 3.2 * 2 * 32 * 100 * 96 * 5 * 300


def test_a_wide_dilation_costs_no_memory(loads):
    x, w = integers((2, 8, 10, 10), (4, 8, 3, 3))
    got = loads("graph f(x, w) { return conv2d(x, w, padding=10**6, dilation=10**6) }").f(x, w)
    assert_array_equal(got, np.einsum("ncij,oc->noij", x, w[..., 1, 1]))


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_the_gradient_of_a_filter_pads_no_copy_of_a_large_image(target):
    graph = mlgraph.loads("graph f(x, w, g) { return vjp(conv2d(x, w, padding=1), w, g) }", target).f
    image = 1, 16, 1024, 1024
    assert plan(graph, image, (16, 16, 3, 3), image)["arena_bytes"] < 8e6


def test_the_edges_of_a_large_image_count_in_the_gradient_of_a_filter():
    x, w, g = integers((1, 2, 1001, 600), (2, 2, 5, 3), (1, 2, 501, 300))
    text = "graph f(x, w, g) { return vjp(conv2d(x, w, stride=2, padding=[2, 1]), w, g) }"
    padded = np.pad(x[0], [(0, 0), (2, 2), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (5, 3), (1, 2))[:, ::2, ::2]
    assert_array_equal(mlgraph.loads(text, "cpu").f(x, w, g), np.einsum("cyxij,oyx->ocij", windows, g[0]))
