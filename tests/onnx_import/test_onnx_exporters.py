"""The forms that PyTorch's and Keras's exporters write, in small."""

import math

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx.reference import ReferenceEvaluator
from onnx_builders import check, normal, parsed, refusal, text_of

import mlgraph
from mlgraph import onnx_backend


def squeezed(x, axis, y):
    """PyTorch's older exporter writes this for `y = x.squeeze(axis)` on a dynamic axis."""
    return f"""
        {y}_axis = Constant<value_ints = [{axis}]>()
        {y}_one = Constant<value_ints = [1]>()
        {y}_shape = Shape({x})
        {y}_size = Gather({y}_shape, {y}_axis)
        {y}_single = Equal({y}_size, {y}_one)
        {y} = If({y}_single) <then_branch = a () => (float {y}_a) {{ {y}_a = Squeeze({x}, {y}_axis) }},
                              else_branch = b () => (float {y}_b) {{ {y}_b = Identity({x}) }}>"""


def network(nodes, **weights):
    return parsed(f"g (float[batch, steps, 4] x) => (float y) {{ {nodes} }}", **weights)


def loaded(model, tmp_path, device="reference"):
    onnx.save(model, tmp_path / "model.onnx")
    return mlgraph.load(tmp_path / "model.onnx", device=device)


def test_a_symbolic_size_may_decide_a_rank(device, tmp_path):
    main = loaded(network(squeezed("x", 1, "y")), tmp_path, device).main
    assert_allclose(main(normal(2, 1, 4)), normal(2, 1, 4)[:, 0], strict=True)
    assert_allclose(main(normal(2, 3, 4)), normal(2, 3, 4), strict=True)


def test_later_nodes_see_the_rank_of_their_case_and_share_the_weights():
    nodes = f"{squeezed('x', 1, 'h')}  p = MatMul(h, w)  {squeezed('p', 0, 'q')}  y = Transpose(q)"
    model = network(nodes, w=normal(4, 5))
    assert text_of(model).count("state ") == 1
    check(model, *([normal(batch, steps, 4)] for batch in (1, 2) for steps in (1, 3)))


def test_a_condition_is_settled_once():
    nodes = "".join(squeezed("x", 1, f"h{n}") for n in range(8)) + " y = Sum(h0, h1, h2, h3, h4, h5, h6, h7)"
    assert text_of(network(nodes)).count("return") == 2


def test_a_rank_may_be_decided_inside_a_branch():
    model = parsed(f"""g (float[batch, steps, 4] x, bool c) => (float y) {{
        y = If(c) <then_branch = t () => (float p) {{ {squeezed("x", 1, "h")}  p = Neg(h) }},
                   else_branch = u () => (float q) {{ {squeezed("x", 1, "q")} }}>
    }}""")
    check(model, *([normal(2, steps, 4), c] for steps in (1, 3) for c in (True, False)))


def test_a_case_in_which_the_model_is_invalid_is_refused_when_it_is_met(tmp_path):
    main = loaded(network(f"{squeezed('x', 1, 'h')}  y = Gemm(h, w)", w=normal(4, 5)), tmp_path).main
    assert_allclose(main(normal(2, 1, 4)), normal(2, 1, 4)[:, 0] @ normal(4, 5), atol=1e-6)
    with pytest.raises(mlgraph.CompileError, match="with these sizes the model has an invalid Gemm"):
        main(normal(2, 3, 4))


def test_what_no_case_supports_is_refused_at_once():
    assert "operator Multinomial" in refusal(network(f"{squeezed('x', 1, 'h')}  y = Multinomial(h)"))


def test_squeeze_without_axes_follows_symbolic_sizes():
    check(network("y = Squeeze(x)"), *([normal(batch, steps, 4)] for batch in (1, 2) for steps in (1, 3)))


def test_the_number_of_cases_is_limited():
    model = parsed("g (float[A, B, C, D, E, F] x) => (float y) { y = Squeeze(x) }")
    assert "Squeeze with symbolic sizes and no axes" in refusal(model)
    assert onnx_backend.run_model(model, [normal(1, 2, 1, 1, 3, 1)], "reference").y.shape == (2, 3)


@pytest.mark.parametrize("declared", [7, "N"])
@pytest.mark.parametrize(
    "split, position, part",
    [
        ("(x, three)", 1, np.s_[3:6]),
        ("(x, three)", -1, np.s_[6:]),
        ("(x, sizes)", -1, np.s_[2:]),
        ("(x)", 4, 4),
    ],
)
def test_a_piece_of_a_split_is_a_slice(declared, split, position, part):
    graph = f"""g (float[2, {declared}] x) => (float y) {{
        pieces = SplitToSequence<axis = 1, keepdims = 0>{split}
        y = SequenceAt(pieces, n)
    }}"""
    model = parsed(graph, three=np.array(3), sizes=np.array([2, 5]), n=np.array(position))
    assert_allclose(
        onnx_backend.run_model(model, [normal(2, 7)], "reference").y, normal(2, 7)[:, part], strict=True
    )


@pytest.mark.parametrize(
    "size, use", [(6, "SequenceAt(s, two)"), ("N", "SequenceAt(s, two)"), (6, "Identity(s)"), (6, "Neg(s)")]
)
def test_a_split_has_no_other_pieces_and_no_other_use(size, use):
    graph = f"g (float[{size}] x) => (float y) {{ s = SplitToSequence(x, three)  y = {use} }}"
    with pytest.raises(mlgraph.CompileError, match=r"out of range|no piece 2|sequence type"):
        onnx_backend.run_model(parsed(graph, two=np.array(2), three=np.array(3)), [normal(6)], "reference")


@pytest.mark.parametrize("type_, dtype, end, rtol", [("float", "f4", 9, 1e-6), ("double", "f8", 26, 1e-14)])
def test_erfc_and_its_slopes_keep_their_digits_in_the_tail(loads, type_, dtype, end, rtol):
    text = text_of(parsed(f"g ({type_}[N] x) => ({type_}[N] y) {{ y = Erfc(x) }}", 15))
    model = loads(text + "graph slopes(x) { y = main(x); a = grad(sum(y), x); return y, a, grad(sum(a), x) }")
    x = np.r_[-1e30, -end : end : 1 / 16, 1e30]
    slope = -2 / math.sqrt(math.pi) * np.exp(-x * x)
    expected = [math.erfc(each) for each in x], slope, -2 * x * slope
    assert_allclose(model.slopes(x.astype(dtype)), expected, rtol=rtol)
    assert_allclose(model.main([-np.inf, np.inf, np.nan]), [2, 0, np.nan])


@pytest.mark.parametrize(
    "node, function",
    [
        ("Expm1(x)", np.expm1),
        ("Log1p(x)", np.log1p),
        ("LessOrEqual(x, half)", lambda x: x <= 0.5),
        ("GreaterOrEqual(x, half)", lambda x: x >= 0.5),
    ],
)
def test_what_keras_writes_in_opset_15(node, function):
    model = parsed(f"g (float[N] x) => (float y) {{ y = {node} }}", 15, half=np.array(0.5, np.float32))
    x = np.float32([1e-9, 0.5, 2])
    assert_allclose(onnx_backend.run_model(model, [x], "reference").y, function(x), rtol=1e-6, strict=True)


def recurrence(test):
    """TensorFlow's `while`, with a counter of its own and a condition on it."""
    return parsed(f"""g (float[3, 2] xs) => (float[3, 2] all) {{
        zero = Constant<value_int = 0>()
        one = Constant<value_int = 1>()
        two = Constant<value_int = 2>()
        three = Constant<value_int = 3>()
        start = Constant<value_floats = [1.0, 1.0]>()
        go = Less(zero, three)
        count, last, all = Loop(three, go, zero, start)
        <body = b (int64 i, bool c, int64 t, float[2] h) => (bool more, int64 u, float[2] n, float[2] o) {{
            x = Gather(xs, t)
            n = Mul(h, x)
            o = Identity(n)
            u = Add(t, one)
            top = ArgMax<keepdims = 0>(n)
            more = Less({test})
        }}>
    }}""")


def test_a_loop_whose_condition_only_counts_stacks_its_outputs(loads):
    model = loads(text_of(recurrence("u, three")) + "graph slope(x) { return grad(sum(main(x)[-1]), x) }")
    x = normal(3, 2)
    assert_allclose(model.main(x), np.cumprod(x, 0), rtol=1e-6)
    assert_allclose(model.slope(x), np.prod(x, 0) / x, rtol=1e-5)


def test_a_loop_that_stops_early_gives_no_padded_outputs():
    for xs, steps in (([[2, 1]] * 3, 3), ([[2, 1], [1, 3], [1, 1]], 2), ([[1, 2]] * 3, 1)):
        (stacked,) = onnx_backend.run_model(recurrence("top, one"), [np.float32(xs)], "reference")
        assert_allclose(stacked, np.cumprod(xs, 0)[:steps])
    with pytest.raises(mlgraph.RunError, match="stopped early"):
        onnx_backend.run_model(recurrence("u, two"), [normal(3, 2)], "reference")


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Attention<is_causal = 1, softcap = 5.0>(q, k, v, seen)",
        """t = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, t)  bias = Where(seen, zero, lowest)
           z = Add(s, bias)  p = Softmax(z)  empty = IsNaN(p)  w = Where(empty, zero, p)  y = MatMul(w, v)""",
    ],
    ids=["operator", "written out"],
)
def test_attention_stores_no_scores(nodes, tmp_path):
    inputs = "float[1, 2, 512, 8] q, float[1, 2, 512, 8] k, float[1, 2, 512, 8] v, bool[512, 512] seen"
    numbers = (
        "zero = Constant<value_float = 0.0>()  one = Constant<value_float = -1.0>()  lowest = Div(one, zero)"
    )
    model = parsed(f"g ({inputs}) => (float y) {{ {numbers} {nodes} }}", opset=23)
    arguments = [*normal(3, 1, 2, 512, 8), np.tri(512, k=-3, dtype=bool)]
    main = loaded(model, tmp_path, "cpu").main
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, dict(zip(["q", "k", "v", "seen"], arguments)))
    assert_allclose(main(*arguments), expected, atol=1e-5)
    assert main.explain(*arguments).to_dict()["arena_bytes"] < 512 * 512
