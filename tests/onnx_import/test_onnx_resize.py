"""Which elements Resize picks. The listed positions are those that ONNX Runtime 1.32 gives."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx_builders import normal, parsed, refusal

from mlgraph import onnx_backend

PYTORCH = 'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'


def resizer(how, scale, size):
    graph = f"g (float[{size}] x) => (float y) {{ y = Resize<{how}>(x, , scales) }}"
    return parsed(graph, scales=np.float32([scale]))


def positions(model, size, device="reference"):
    return onnx_backend.run_model(model, [np.arange(size, dtype=np.float32)], device).y.tolist()


@pytest.mark.parametrize("declared", [31, "N"])
@pytest.mark.parametrize("period", [2, 3, 5, 7, 10])
def test_a_scale_of_one_nth_takes_every_nth_element(period, declared):
    assert positions(resizer(PYTORCH, 1 / period, declared), 31) == list(range(0, 31, period))[: 31 // period]


@pytest.mark.parametrize(
    "coordinates, rounding, scale, size, expected",
    [
        ("asymmetric", "floor", 0.6, 10, [0, 1, 3, 5, 6, 8]),
        ("asymmetric", "ceil", 0.7, 12, [0, 2, 3, 5, 6, 8, 9, 10]),
        ("half_pixel", "round_prefer_floor", 0.7, 12, [0, 2, 3, 4, 6, 7, 9, 10]),
        ("half_pixel_symmetric", "floor", 0.2, 22, [3, 8, 13, 18]),
    ],
)
def test_the_error_of_an_f32_scale_picks_no_element(device, coordinates, rounding, scale, size, expected):
    how = f'coordinate_transformation_mode = "{coordinates}", nearest_mode = "{rounding}"'
    assert positions(resizer(how, scale, "N"), size, device) == expected


def test_the_error_of_an_f32_region_picks_no_element():
    graph = """g (float[11] x) => (float y) {
        y = Resize<coordinate_transformation_mode = "tf_crop_and_resize", nearest_mode = "floor">(x, roi, , n)
    }"""
    assert positions(parsed(graph, roi=np.float32([0.7, 0.9]), n=np.array([2])), 11) == [7, 9]


def test_given_sizes_are_exact():
    graph = f"g (float[14] x) => (float y) {{ y = Resize<{PYTORCH}>(x, , , n) }}"
    assert positions(parsed(graph, n=np.array([2])), 14) == [0, 7]


@pytest.mark.parametrize("declared", [6, "N"])
@pytest.mark.parametrize("how", [PYTORCH, 'mode = "linear"', 'mode = "cubic"'])
def test_a_scale_that_keeps_the_shape_keeps_the_values(how, declared):
    assert positions(resizer(how, 1.1, declared), 6) == list(range(6))


def test_the_same_model_resizes_a_size_that_does_change():
    assert positions(resizer(PYTORCH, 1.1, "N"), 10) == [0, *range(10)]


@pytest.mark.parametrize("opset, node", [(9, "Upsample(x, s)"), (7, "Upsample<scales = [1.0, 1.5]>(x)")])
def test_upsample_is_resize(opset, node):
    model = parsed(f"g (float[2, 4] x) => (float y) {{ y = {node} }}", opset, s=np.float32([1, 1.5]))
    x = normal(2, 4)
    assert_array_equal(onnx_backend.run_model(model, [x], "reference").y, x[:, [0, 0, 1, 2, 2, 3]])


@pytest.mark.parametrize("scale", [0, -1, np.nan])
def test_a_scale_must_be_positive(scale):
    assert "Resize" in refusal(resizer(PYTORCH, scale, "N"))
