"""Models in half precision, and in the narrower types of quantised weights."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator
from onnx_builders import check, normal, parsed, refusal, text_of

import mlgraph
from mlgraph import onnx_backend
from mlgraph.cli import main

HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


@pytest.mark.parametrize("name, dtype", [("float16", "f16"), ("bfloat16", "bf16")])
def test_weights_stay_halves_and_can_be_trained(name, dtype, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = f"""g ({name}[N, 3] x) => ({name}[N, 2] y) {{
        h = Gemm<transB = 1>(x, w)  y = BatchNormalization(h, gain, gain, mean, spread)
    }}"""
    x, w, ones = (each.astype(HALVES[name]) for each in (normal(4, 3), normal(2, 3), np.ones(2)))
    onnx.save(
        parsed(graph, w=w, gain=ones, mean=np.ones(2, np.float32), spread=4 * np.ones(2, np.float32)),
        "m.onnx",
    )
    assert main(["import", "m.onnx", "-o", "m.mlg"]) == 0
    text = (tmp_path / "m.mlg").read_text()
    assert f'state w = load("m.safetensors", "w", dtype={dtype})' in text
    assert "ref weights = [w, gain]" in text
    model = mlgraph.loads(
        f"{text}\ngraph slope(x: {dtype}[4, 3]) {{ return grad(sum(main(x)), w) }}", "reference"
    )
    y, slope, x = model.main(x), model.slope(x), x.astype(float)
    assert y.dtype == slope.dtype == model.state["w"].dtype == w.dtype
    assert_allclose(y.astype(float), (x @ w.astype(float).T - 1) / 2 + 1, atol=0.02)
    assert_allclose(slope.astype(float), [x.sum(0) / 2] * 2, rtol=0.01)


@pytest.mark.parametrize("name", HALVES)
@pytest.mark.parametrize(
    "node",
    [
        "ReduceL2(x)",
        "LpNormalization(x)",
        "GlobalLpPool(x)",
        "Mean(x, x, x)",
        "LRN<size = 3>(x)",
        "LeakyRelu<alpha = 0.1>(x)",
        'Resize<mode = "linear">(x, , scales)',
    ],
)
def test_an_operator_of_several_steps_rounds_once(name, node):
    x = (2000 * np.tanh(normal(1, 1, 3, 300))).astype(HALVES[name])
    half, wide = (
        onnx_backend.prepare(
            parsed(
                f"g ({each}[1, 1, 3, 300] x) => ({each} y) {{ y = {node} }}",
                22,
                scales=np.float32([1, 1, 2, 3]),
            ),
            "reference",
        ).run([x])[0]
        for each in (name, "float")
    )
    assert_array_equal(half, wide.astype(x.dtype), strict=True)


def test_a_long_softmax_does_not_overflow():
    model = onnx_backend.prepare(parsed("g (float16[N] x) => (float16[N] y) { y = Softmax(x) }"), "reference")
    assert_array_equal(model.run([np.zeros(2**17, np.float16)])[0], 2**-17)


@pytest.mark.parametrize("name", HALVES)
def test_attention_in_halves_stores_no_scores(name):
    inputs = ", ".join(f"{name}[1, 2, 1024, 32] {each}" for each in "qkv")
    text = text_of(parsed(f"g ({inputs}) => ({name} y) {{ y = Attention<is_causal = 1>(q, k, v) }}", 23))
    assert '"attention"' in mlgraph.loads(text, "cpu").main.emit("optimized")


def test_a_cast_to_a_narrow_float_rounds_every_half_as_ml_dtypes_does(device):
    names = "FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT4E2M1"
    codes = [getattr(onnx.TensorProto, name) for name in names]
    casts = " ".join(f"y{code} = Cast<to = {code}, saturate = 0>(x)" for code in codes)
    model = parsed(f"g (float16[N] x) => ({', '.join(f'y{code}' for code in codes)}) {{ {casts} }}", 23)
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = x[~np.isnan(x)]
    for code, y in zip(codes, onnx_backend.prepare(model, device).run([x]), strict=True):
        expected = x.astype(np.float32).astype(onnx.helper.tensor_dtype_to_np_dtype(code))
        assert y.dtype == expected.dtype
        assert_array_equal(y.astype(float), expected.astype(float))
        assert_array_equal(y[y == 0].view(np.uint8), expected[y == 0].view(np.uint8))


def test_four_bit_weights_are_dequantised_in_blocks():
    weights = np.random.default_rng(0).integers(-8, 8, (8, 5)).astype(ml_dtypes.int4)
    graph = """g (float[N, 5] x) => (float[N, 8] y) {
        turned = Transpose(w)
        wide = DequantizeLinear<axis = 1, block_size = 4>(turned, scale)
        y = MatMul(x, wide)
    }"""
    model = parsed(graph, w=weights, scale=normal(5, 2))
    assert "weights" not in text_of(model)
    check(model, [normal(3, 5)])


def test_halves_quantise_to_more_integers_than_they_have():
    graph = """g (float16[N] x) => (uint16[N] q, float16[N] y) {
        q = QuantizeLinear(x, scale, zero)  y = DequantizeLinear(q, scale, zero)
    }"""
    model = parsed(graph, scale=np.float16(0.25), zero=np.uint16(40001))
    x = np.float16([-3, 0.3, 1000])
    q, y = onnx_backend.prepare(model, "reference").run([x])
    assert_array_equal(q, ReferenceEvaluator(model).run(["q"], {"x": x})[0], strict=True)
    assert_array_equal(y, np.float16([-3, 0.25, 1000]), strict=True)


@pytest.mark.parametrize(
    "nodes, cause",
    [
        ("y = Cast<to = 22>(x)", "Cast with a result of type int4"),
        ("n = Cast<to = 17>(x)  y = BitCast<to = 2>(n)", "BitCast with element type float8e4m3fn"),
        ("y = Cast<to = 24>(x)", "element type float8e8m0"),
    ],
)
def test_what_needs_more_than_a_narrow_types_values_is_refused(nodes, cause):
    assert cause in refusal(parsed(f"g (float[3] x) => (float y) {{ {nodes} }}", 26))
