"""Operators that read or write at computed places, with the settings that ONNX's node tests leave out."""

import numpy as np
import pytest
from onnx_builders import check, normal, parsed


@pytest.mark.parametrize(
    "settings",
    [
        "output_height = 2, output_width = 3",
        'output_height = 2, mode = "max", spatial_scale = 0.5',
        'output_width = 2, sampling_ratio = 3, coordinate_transformation_mode = "output_half_pixel"',
    ],
)
def test_regions_of_any_size_are_aligned(settings):
    inputs = "float[N, 2, H, 6] x, float[R, 4] r, int64[R] n"
    model = parsed(f"g ({inputs}) => (float y) {{ y = RoiAlign<{settings}>(x, r, n) }}")
    boxes = np.float32([[0.2, 0.3, 5.1, 6.4], [-3, -2.5, 2, 9], [2, 2, 2.4, 2.1], [3, 3, 1, 1]])
    check(model, [normal(2, 2, 7, 6), boxes, [1, 0, 1, 0]], [normal(1, 2, 5, 6), boxes[:1], [0]])


def test_a_deformed_convolution_has_groups_strides_and_a_mask(device):
    model = parsed(
        """g (float[N, 4, 6, 5] x, float[N, 24, 3, 4] o, float[N, 12, 3, 4] m) => (float y) {
            y = DeformConv<group = 2, offset_group = 2, strides = [2, 1], dilations = [1, 2],
                           pads = [1, 0, 0, 1]>(x, w, o, b, m)
        }""",
        w=normal(6, 2, 3, 2),
        b=normal(6),
    )
    check(model, [normal(2, 4, 6, 5), 2 * normal(2, 24, 3, 4), normal(2, 12, 3, 4)], device=device)


def test_blocks_overlap_in_an_image_with_uneven_padding():
    model = parsed(
        """g (float[N, 12, 15] x) => (float y) {
            y = Col2Im<strides = [2, 1], dilations = [1, 2], pads = [1, 0, 0, 2]>(x, image, block)
        }""",
        image=np.int64([6, 5]),
        block=np.int64([3, 2]),
    )
    check(model, [normal(1, 12, 15)], [normal(3, 12, 15)])


@pytest.mark.parametrize("parts, onesided", [(1, 1), (1, 0), (2, 0)])
def test_a_spectrogram_follows_the_length_of_its_signal(parts, onesided):
    model = parsed(
        f"g (float[N, T, {parts}] x) => (float y) {{ y = STFT<onesided = {onesided}>(x, step, window) }}",
        step=np.int64(3),
        window=normal(8),
    )
    check(model, [normal(2, 20, parts)], [normal(1, 9, parts)])


@pytest.mark.parametrize("opset", [17, 20])
@pytest.mark.parametrize("length", ["", ", length"])
@pytest.mark.parametrize("parts, inverse, onesided", [(1, 0, 0), (2, 0, 0), (1, 0, 1), (2, 1, 1), (2, 1, 0)])
def test_a_transform_follows_the_length_of_its_signal(parts, inverse, onesided, length, opset):
    node = f"DFT<inverse = {inverse}, onesided = {onesided}>(x{length})"
    model = parsed(
        f"g (double[2, S, T, {parts}] x) => (double y) {{ y = {node} }}", opset, length=np.int64(7)
    )
    check(model, [normal(2, 5, 9, parts).astype(float)], [normal(2, 8, 4, parts).astype(float)])


def test_a_quantised_convolution_has_a_scale_for_each_output():
    rng = np.random.default_rng(0)
    model = parsed(
        """g (uint8[N, 2, 5, 5] x) => (uint8 y) {
            y = QLinearConv<pads = [1, 1, 1, 1]>(x, xs, xz, w, ws, wz, ys, yz, b)
        }""",
        xs=np.float32(0.02),
        xz=np.uint8(120),
        w=rng.integers(-100, 100, (3, 2, 3, 3), np.int8),
        ws=np.float32([0.01, 0.003, 0.02]),
        wz=np.int8([0, 0, 0]),
        ys=np.float32(0.07),
        yz=np.uint8(99),
        b=np.int32([500, -900, 0]),
    )
    check(model, [rng.integers(0, 256, (2, 2, 5, 5), np.uint8)])
