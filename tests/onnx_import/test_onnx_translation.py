"""What the translation writes, and what it refuses."""

import numpy as np
import onnx
import pytest
from onnx_builders import check, dense_layer, normal, parsed, refusal, text_of

import mlgraph
from mlgraph import onnx_backend


def test_a_layer_reads_as_one_would_write_it():
    assert text_of(dense_layer()).splitlines()[2:] == [
        'state w = load("model.safetensors", "w")  # f32[2, 3]',
        'state b = load("model.safetensors", "b")  # f32[2]',
        "",
        "ref weights = [w, b]",
        "",
        "graph main(x: f32[N, 3]) -> f32[N, 2] {",
        "    y = tanh(x @ w.T + b)",
        "    return y",
        "}",
    ]


def test_shape_arithmetic_is_folded_and_sizes_stay_sizes():
    model = parsed("""g (float[B, T, 12] x) => (float y) {
        shape = Shape<end = 2>(x)
        rows = ReduceProd(shape)
        rest = Constant<value_ints = [-1, 4]>()
        target = Concat<axis = 0>(rows, rest)
        y = Reshape(x, target)
    }""")
    assert "    y = reshape(x, [B * T, -1, 4])\n    return y" in text_of(model)
    check(model, [normal(2, 3, 12)], [normal(5, 1, 12)])


def test_sizes_through_floats_round_as_f32_does():
    model = parsed("""g (float[N] x) => (float[M] y) {
        n = Shape(x)
        real = Cast<to = 1>(n)
        share = Constant<value_float = 0.29>()
        scaled = Mul(real, share)
        count = Cast<to = 7>(scaled)
        zero = Constant<value_ints = [0]>()
        y = Slice(x, zero, count)
    }""")
    check(model, [normal(100)], [normal(7)], [normal(0)])


def test_division_of_negative_sizes_truncates():
    model = parsed("""g (float[N] x) => (int64[1] quotient, int64[1] rest) {
        n = Shape(x)
        four = Constant<value_int = 4>()
        less = Sub(four, n)
        quotient = Div(less, four)
        rest = Mod<fmod = 1>(less, four)
    }""")
    check(model, [normal(9)], [normal(1)])


def test_names_become_valid_and_stay_recognisable():
    names = ["input.1", "sum", "for", "0", "fc.weight", "fc/weight", "größe", 'a"\nb', "fmod"]
    inputs = [onnx.helper.make_tensor_value_info(name, 1, ["batch + 1"]) for name in names]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Sum", names, ["out:0"])], "g", inputs, [onnx.ValueInfoProto(name="out:0")]
    )
    model = mlgraph.loads(text_of(onnx.helper.make_model(graph)), device="reference")
    valid = ["input_1", "sum_2", "for_2", "v0", "fc_weight", "fc_weight_2", "größe", "a_b", "fmod_2"]
    assert model.main(**{name: [n] for n, name in enumerate(valid)}) == [36]


def test_helpers_are_copied_only_when_used():
    assert text_of(dense_layer()).count("graph ") == 1
    text = text_of(parsed("g (int32[4] a, int32[4] b) => (int32[4] y) { y = Div(a, b) }"))
    assert [line.split("(")[0] for line in text.splitlines() if line.startswith("graph ")] == [
        "graph main",
        "graph integer_fmod",
        "graph truncated_divide",
    ]


def test_work_on_constants_alone_becomes_a_const():
    graph = "g (float[N, 8] x) => (float[N, 8] y) { w = DequantizeLinear(q, scale)  y = MatMul(x, w) }"
    model = parsed(graph, q=(20 * normal(8, 8)).astype(np.int8), scale=np.array(0.1, np.float32))
    assert "\nconst w = " in text_of(model)
    check(model, [normal(3, 8)])


def test_statistics_and_settings_are_not_trained():
    graph = """g (float[N, 2, H, W] x) => (float y) {
        normalised = BatchNormalization(x, gain, bias, centre, spread)
        scales = Concat<axis = 0>(same, twice)
        y = Resize<mode = "linear">(normalised, , scales)
    }"""
    ones = np.ones(2, np.float32)
    model = parsed(graph, gain=normal(2), bias=ones, centre=-ones, spread=3 * ones, same=ones, twice=2 * ones)
    text = text_of(model)
    assert "ref weights = [gain, bias]" in text and "state spread" in text and "twice" not in text
    check(model, [normal(1, 2, 3, 4)], [normal(2, 2, 5, 2)])


def test_an_input_that_decides_a_shape_is_a_compile_time_parameter():
    model = parsed("g (float[N, 6] x, int64[3] shape) => (float y) { y = Reshape(x, shape) }")
    assert mlgraph.loads(text_of(model), device="reference").main(normal(4, 6), [0, -1, 2]).shape == (4, 3, 2)
    check(model, [normal(4, 6), [0, -1, 2]], [normal(4, 6), [2, 2, 6]])


def test_functions_of_the_model_are_written_out():
    model = parsed("""g (float[N] x) => (float[N] y) { h = own.leak<slope = 0.5>(x)  y = own.leak(h) }
        <domain: "own", opset_import: ["": 21]>
        leak<slope: float = 0.25>(a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""")
    assert onnx_backend.run_model(model, [np.float32([-8, 2])], "reference").y.tolist() == [-1, 2]


def test_a_branch_stays_a_branch(device):
    model = parsed("""g (bool c, float[N] x) => (float[N] y) {
        y = If(c) <then_branch = a () => (float[N] p) { p = Exp(x) },
                   else_branch = b () => (float[N] q) { q = Neg(x) }>
    }""")
    check(model, [True, normal(3)], [False, normal(3)], device=device)


@pytest.mark.parametrize("limit", ["n", "five", "endless"])
def test_a_loop_stops_at_its_condition_or_its_limit(limit):
    model = parsed(f"""g (int64 n, bool go, float x) => (float y, float z) {{
        five = Constant<value_int = 5>()
        endless = Constant<value_int = 9223372036854775807>()
        top = Constant<value_float = 100.0>()
        y, z = Loop({limit}, go, x, x)
        <body = b (int64 i, bool c, float p, float q) => (bool more, float r, float s) {{
            r = Identity(q)
            s = Add(p, q)
            more = Less(s, top)
        }}>
    }}""")
    check(model, *([n, go, np.float32(x)] for n, go, x in [(3, True, 1), (50, True, 30), (3, False, 1)]))


def test_a_counted_loop_collects_its_outputs(device):
    model = parsed("""g (float[T, 2] xs, float[2] start) => (float[2] last, float[T, 2] all) {
        shape = Shape<end = 1>(xs)
        count = Squeeze(shape)
        go = Constant<value = bool {1}>()
        last, all = Loop(count, go, start)
        <body = b (int64 i, bool c, float[2] h) => (bool d, float[2] n, float[2] o) {
            d = Identity(c)
            x = Gather(xs, i)
            n = Add(h, x)
            o = Mul(n, h)
        }>
    }""")
    check(model, [normal(4, 2), normal(2)], device=device)


@pytest.mark.parametrize(
    "node",
    [
        'Conv<auto_pad = "SAME_LOWER", strides = [2, 3], group = 2>(x, w)',
        "ConvTranspose<strides = [2, 1], pads = [1, 0, 0, 2], dilations = [1, 2]>(x, w)",
        "MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 0], ceil_mode = 1>(x)",
        "AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)",
    ],
)
def test_windows_follow_symbolic_sizes(node):
    model = parsed(f"g (float[N, 4, H, W] x) => (float y) {{ y = {node} }}", w=normal(4, 2, 3, 3))
    check(model, [normal(1, 4, 7, 8)], [normal(2, 4, 6, 5)])


def test_everything_unsupported_is_named_in_one_message():
    message = refusal(
        parsed("""g (float[1, 1, 4, 4] x, complex64[2] h, seq(float[2]) s) => (float y, float z) {
            a = Multinomial(x)
            b = own.Magic(a)
            c = Resize<mode = "area">(b)
            d = Cast<to = 8>(c)
            e = Relu<slope = 2>(d)
            f = Multinomial(e)
            y = If(f) <then_branch = t () => (float p) { p = Optional(x) },
                       else_branch = u () => (float q) { q = Neg(x) }>
            z = Neg(h)
        }""")
    )
    assert message.splitlines() == [
        "model.onnx uses what mlgraph does not support:",
        "  element type complex64, at input 'h'",
        "  a value of sequence type, at input 's'",
        "  operator Multinomial, at node 'a' and 1 more",
        "  operator own.Magic, at node 'b'",
        "  attribute mode=area of Resize, at node 'c'",
        "  element type string, at node 'd'",
        "  attribute slope=2 of Relu, at node 'e'",
        "  operator Optional, at node 'p'",
    ]


@pytest.mark.parametrize(
    "nodes, opset, cause",
    [
        ("n = ArgMax(x)  y = Expand(x, n)", 21, "Expand with a shape computed at run time"),
        ("y = Relu(missing)", 21, "'missing', which no earlier node defines"),
        ("y = Concat<axis = 3>(x, x)", 21, "an invalid Concat"),
        ("y = Add(x)", 21, "an invalid Add"),
        ("s = Shape(x)  i = Constant<value_int = 5>()  y = Gather(s, i)", 21, "an invalid Gather"),
        ("y = Slice<starts = [0], ends = [1]>(x)", 9, "Slice before opset 10"),
        ("y = Relu(x)", 999, "opset 999"),
        ("y = If(x)", 21, "an invalid If"),
    ],
)
def test_a_bad_model_is_refused_with_the_cause(nodes, opset, cause):
    assert cause in refusal(parsed(f"g (float[3] x) => (float y) {{ {nodes} }}", opset))


def test_only_what_could_be_learnt_is_among_the_weights():
    graph = """g (float[2] x) => (float[2] y) {
        a = Mul(x, val_1)  b = Mul(a, val_2)  c = Mul(b, gain)  d = Mul(c, heat)  y = Mul(d, average)
    }"""
    ones = np.ones(2, np.float32)
    model = parsed(graph, val_1=ones / 8, val_2=normal(2), gain=ones, heat=ones[0], average=normal(2))
    for name, kind in (("heat", "PARAMETER"), ("average", "BUFFER")):
        key = "pkg.torch.export.graph_signature.InputSpec.kind"
        model.graph.value_info.add(name=name).metadata_props.add(key=key, value=kind)
    assert "ref weights = [val_2, gain, heat]" in text_of(model)
    assert onnx_backend.is_compatible(model)
    assert not onnx_backend.is_compatible(parsed("g (float[2, 2] x) => (float y) { y = Multinomial(x) }"))


def test_bit_casts_of_inputs_and_constants():
    pytest.importorskip("onnx", "1.21")  # which added the operator
    graph = """g (uint64[2] x) => (double[2] a, uint32 b, float[2] c) {
        a = BitCast<to = 11>(x)  b = BitCast<to = 12>(tenth)  c = BitCast<to = 1>(bits) }"""
    bits = np.uint32([0xBF800000, 0x7F800000])
    model = parsed(graph, 26, tenth=np.float32(-0.1), bits=bits)
    a, b, c = onnx_backend.prepare(model, "reference").run([np.float64([-2, 0.3]).view(np.uint64)])
    assert (a.tolist(), b, c.tolist()) == ([-2, 0.3], 0xBDCCCCCD, [-1, np.inf])
    assert "a constant NaN" in refusal(parsed(graph, 26, tenth=np.float32(np.nan), bits=bits))


def test_a_value_may_have_the_name_of_a_function_that_its_operators_become():
    graph = "g (float[2] sinh) => (float[2] y) { arcsinh = Sinh(sinh)  y = Asinh(arcsinh) }"
    x = np.array([-3, 1e-6], np.float32)
    np.testing.assert_allclose(mlgraph.loads(text_of(parsed(graph)), device="reference").main(x), x, 1e-6)
