"""Models whose sizes have bounds or come from the data, in the forms that exporters write."""

import ast
import re

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator
from onnx_builders import check, normal, parsed, refusal, text_of

import mlgraph
from mlgraph import onnx_backend

SHAPES = [(2, 5), (1, 1), (3, 7)]


def model_of(graph, opset=21, **weights):
    """`#2` is a scalar constant, and `#[2, -1]` a vector."""
    constants = {}

    def named(match):
        constants[name := f"k{len(constants)}"] = np.array(ast.literal_eval(match[1]))
        return name

    graph = re.sub(r"#(\[.*?\]|[-\d.]+)", named, graph)
    constants = {name: np.float32(x) if x.dtype == float else x for name, x in constants.items()}
    return parsed(graph, opset, **weights, **{name: np.asarray(x) for name, x in constants.items()})


@pytest.fixture
def load(tmp_path):
    def load(model, bounds, device="reference"):
        onnx.save(model, tmp_path / "model.onnx")
        return mlgraph.load(tmp_path / "model.onnx", device, bounds=bounds).main

    return load


@pytest.fixture
def served(load):
    """One program must serve every call as ONNX's reference does. Gives its checks and branches."""

    def served(model, bounds, *calls, device="reference"):
        main, names = load(model, bounds, device), [each.name for each in model.graph.input]
        for inputs in calls:
            results = main(*inputs)
            expected = ReferenceEvaluator(model).run(None, dict(zip(names, inputs)))
            for ours, theirs in zip(results if len(expected) > 1 else [results], expected, strict=True):
                assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)
        (program,) = {main.emit("tensor", *inputs) for inputs in (calls[0], calls[-1])}
        return re.findall(r"mlg_tensor\.(assert|if)\b", program)

    return served


def size(x, axis, name):
    """PyTorch's `x.size(axis)`, as a scalar and as a vector of one."""
    return f"{name}_ = Shape({x})  {name} = Gather({name}_, #{axis})  {name}1 = Unsqueeze({name}, #[0])"


def expanded(x, shape, y):
    """PyTorch's `x.expand(shape)`, in which -1 keeps a size."""
    return f"""{y}_rank = Shape({shape})  {y}_ones = ConstantOfShape<value = int64[1] {{1}}>({y}_rank)
        {y}_less = Mul({y}_ones, #-1)  {y}_keeps = Equal({shape}, {y}_less)
        {y}_shape = Where({y}_keeps, {y}_ones, {shape})  {y} = Expand({x}, {y}_shape)"""


def heads(x, y):
    return f"{y}_ = Reshape({x}, #[0, 0, 2, -1])  {y} = Transpose<perm = [0, 2, 1, 3]>({y}_)"


def attended(q, k, v, bias, y):
    """With the scale computed from the shape, as for `scaled_dot_product_attention`."""
    return f"""{size(q, -1, "width")}  {size(q, 0, "rows")}  {size(q, 2, "columns")}
        real = Cast<to = 1>(width1)  root = Sqrt(real)  keys = Transpose<perm = [0, 1, 3, 2]>({k})
        raw = MatMul({q}, keys)  scaled = Div(raw, root)  biased = Add(scaled, {bias})  p = Softmax(biased)
        mixed = MatMul(p, {v})  moved = Transpose<perm = [0, 2, 1, 3]>(mixed)
        whole = Concat<axis = 0>(rows1, columns1, #[-1])  {y} = Reshape(moved, whole)"""


def tokens(*shape):
    return np.random.default_rng(shape).integers(0, 9, shape)


@pytest.mark.share(emulator=0)
def test_an_encoder_needs_no_checks(served, device):
    graph = f"""g (int64[batch, length] ids, int64[batch, length] mask) => (float y) {{
        {size("ids", 0, "b")}  {size("ids", 1, "t")}  places = Slice(table, #[0], t1, #[1])
        words = Gather(embedding, ids)  positions = Gather(embedding, places)  sum = Add(words, positions)
        h = LayerNormalization(sum, gain)  {heads("h", "q")}
        wide = Unsqueeze(mask, #[1, 2])  full = Concat<axis = 0>(b1, #[1], t1, t1)
        {expanded("wide", "full", "seen")}
        one = Cast<to = 1>(seen)  less = Sub(one, #1.0)  bias = Mul(less, #1000.0)
        {attended("q", "q", "q", "bias", "y")} }}"""
    model = model_of(graph, table=np.arange(9)[None], embedding=normal(9, 8), gain=normal(8))
    calls = [[tokens(*shape), np.sign(tokens(*shape)) | (np.arange(shape[1]) == 0)] for shape in SHAPES]
    assert served(model, {"batch": 3, "length": 7}, *calls, device=device) == []


@pytest.mark.parametrize("total, checks", [("past + new", False), ("past + 1", True)])
def test_a_decoder_with_past_keys(served, total, checks):
    graph = f"""g (int64[batch, new] ids, float[batch, 2, past, 4] cache, float[batch, total] mask)
        => (float y, float present) {{
        {size("ids", 1, "t")}  {size("cache", -2, "before")}  end = Add(before, t)
        flat = Concat<axis = 0>(#[-1], t1)  viewed = Reshape(ids, flat)  words = Gather(embedding, viewed)
        places = Range(before, end, #1)  positions = Gather(embedding, places)  h = Add(words, positions)
        {heads("h", "q")}  present = Concat<axis = 2>(cache, q)  {size("present", 2, "all")}
        first = Sub(all1, t1)  band = Slice(causal, first, all1, #[0])  seen = Slice(band, #[0], all1, #[1])
        wide = Unsqueeze(mask, #[1, 2])  bias = Where(seen, wide, #-1000.0)
        {attended("q", "present", "present", "bias", "y")} }}"""
    model = model_of(graph, embedding=normal(9, 8), causal=np.tri(9, dtype=bool))
    model.graph.input[2].type.tensor_type.shape.dim[1].dim_param = total
    calls = [
        [tokens(b, new), normal(b, 2, past, 4), normal(b, past + new)]
        for b, new, past in [(2, 3, 0), (1, 1, 5), (3, 4, 2)]
    ]
    bounds = {"batch": 3, "new": 4, "past": 5} | ({total: 9} if checks else {})
    assert set(served(model, bounds, *calls)) == ({"assert"} if checks else set())


def test_a_vision_transformer_needs_no_checks(served):
    graph = f"""g (float[batch, 3, 4, 4] x) => (float y) {{
        patches = Conv<strides = [2, 2]>(x, w)  shape = Shape(patches)  front = Slice(shape, #[0], #[2])
        flat = Concat<axis = 0>(front, #[-1])  grid = Reshape(patches, flat)
        items = Transpose<perm = [0, 2, 1]>(grid)
        {size("x", 0, "b")}  each = Concat<axis = 0>(b1, #[-1, -1])  {expanded("token", "each", "first")}
        h = Concat<axis = 1>(first, items)  {heads("h", "q")}  {attended("q", "q", "q", "#0.0", "z")}
        y = Gather<axis = 1>(z, #0) }}"""
    model = model_of(graph, w=normal(8, 3, 2, 2), token=normal(1, 1, 8))
    assert served(model, {"batch": 4}, *([normal(n, 3, 4, 4)] for n in (1, 4, 2))) == []


@pytest.mark.share(1 / 2)
@pytest.mark.parametrize("bounds", [{"batch": 3}, {"batch": 3, "height": 12, "width": 12}])
def test_a_residual_network(served, bounds):
    graph = """g (float[batch, 2, height, width] x) => (float y) {
        a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w)  b = BatchNormalization(a, v, v, v, spread)
        c = Relu(b)  d = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(c)
        e = Conv<pads = [1, 1, 1, 1]>(d, w)  f = Add(d, e)  g = GlobalAveragePool(f)  h = Flatten(g)
        y = Gemm(h, out) }"""
    model = model_of(graph, w=normal(2, 2, 3, 3), v=normal(2), spread=normal(2) ** 2, out=normal(2, 3))
    shapes = [(1, 2, 7, 9), (3, 2, 12, 5) if "height" in bounds else (3, 2, 7, 9)]
    assert "if" not in served(model, bounds, *([normal(*each)] for each in shapes))


@pytest.mark.share(1 / 2)
@pytest.mark.parametrize("operator, gates, starts", [("LSTM", 4, "h, h"), ("GRU", 3, "h")])
def test_a_recurrent_layer(served, operator, gates, starts):
    graph = f"""g (float[batch, steps, 3] x) => (float y, float last) {{
        {size("x", 0, "b")}  shape = Concat<axis = 0>(#[2], b1, #[2])  h = ConstantOfShape(shape)
        t = Transpose<perm = [1, 0, 2]>(x)
        all, last = {operator}<hidden_size = 2, direction = "bidirectional">(t, w, r, , , {starts})
        moved = Transpose<perm = [0, 2, 1, 3]>(all)  y = Reshape(moved, #[0, 0, -1]) }}"""
    model = model_of(graph, w=normal(2, 2 * gates, 3), r=normal(2, 2 * gates, 2))
    assert "if" not in served(model, {"batch": 3, "steps": 7}, *([normal(*each, 3)] for each in SHAPES))


@pytest.mark.share(1 / 2)
@pytest.mark.parametrize(
    "nodes",
    [
        """last, y = Scan(start, x) <num_scan_inputs = 1,
           body = b (float[M] h, float[M] item) => (float[M] new, float[M] out) {
               new = Add(h, item)  out = Tanh(new) }>""",
        """always = Less(#0, #1)  last, y = Loop(n, always, start) <
           body = b (int64 i, bool c, float[M] h) => (bool more, float[M] new, float[M] out) {
               item = Gather(x, i)  new = Add(h, item)  out = Tanh(new)  more = Identity(c) }>""",
        """long = Greater(n, #2)  y = If(long) <
           then_branch = a () => (float p) { p = Slice(x, #[1], #[-1]) },
           else_branch = b () => (float q) { q = Neg(x) }>""",
        """long = Greater(n, #2)  y = If(long) <
           then_branch = a () => (float p) { p = Expand(start, #[2, 1]) },
           else_branch = b () => (float q) { q = Expand(start, #[3, 1]) }>""",
    ],
    ids=["scan", "loop", "if", "if with fixed sizes"],
)
def test_control_flow(served, nodes):
    graph = f"g (float[N, M] x) => (float y) {{ {size('x', 0, 'n')}  start = Gather(x, #0)  {nodes} }}"
    served(model_of(graph), {"N": 3, "M": 7}, *([normal(*each)] for each in SHAPES))


@pytest.mark.share(1 / 3)
@pytest.mark.parametrize(
    "nodes",
    [
        "f = Cast<to = 1>(n)  g = Div(f, #3.0)  h = Ceil(g)  m = Cast<to = 7>(h)",
        "f = Cast<to = 1>(n)  g = Mul(f, #1.5)  h = Sub(g, #0.25)  m = Cast<to = 7>(h)",
        "a = Sub(n, #4)  b = Div(a, #2)  m = Add(b, #2)",
        "a = Sub(n, #4)  m = Abs(a)",
        "a = Min(n, #4)  m = Max(a, #2)",
        "a = Concat<axis = 0>(n1, #[3])  m = ReduceMax<keepdims = 0>(a)",
        "f = Cast<to = 1>(n)  r = Range(#0.5, f, #2.0)  m = Size(r)",
        "a = Neg(n)  m = Mod(a, #4)",
        "a = Less(n, #4)  b = Equal(n, #7)  c = Or(a, b)  d = Not(c)  m = Where(d, n, #2)",
        "a = GreaterOrEqual(n, #4)  b = Cast<to = 7>(a)  m = Add(n, b)",
    ],
)
def test_arithmetic_on_a_size_gives_a_size(served, nodes):
    graph = f"""g (float[N] x) => (float y) {{
        {size("x", 0, "n")}  {nodes}  shape = Unsqueeze(m, #[0])  y = Expand(#1.0, shape) }}"""
    assert "if" not in served(model_of(graph), {"N": 8}, *([normal(n)] for n in range(1, 9)))


def test_an_expand_to_a_difference_of_sizes(served):
    graph = f"""g (float[N] x) => (float y) {{ {size("x", 0, "n")}  less = Sub(n1, #[1])
        rest = Slice(x, #[1], n1)  shape = Concat<axis = 0>(less, less)
        {expanded("rest", "shape", "y")} }}"""
    assert "if" not in served(model_of(graph), {"N": 5}, *([normal(n)] for n in (1, 2, 5)))


def test_the_maximum_of_nothing_is_the_lowest_number(served):
    model = parsed("g (float[N] x) => (float y) { y = ReduceMax(x) }")
    assert served(model, {"N": 5}, *([normal(n)] for n in (0, 3))) == []


def test_a_size_as_a_float_needs_no_branch(served):
    graph = f"""g (float[N] x) => (float y, int64 m) {{
        {size("x", 0, "n")}  f = Cast<to = 1>(n1)  r = Sqrt(f)  y = Div(x, r)  m = Cast<to = 7>(r) }}"""
    assert served(model_of(graph), {"N": 9}, *([normal(n)] for n in (0, 3, 9))) == []


@pytest.mark.share(1 / 2)
@pytest.mark.parametrize(
    "label, name",
    [("batch size", "batch size"), ("batch size", "batch_size"), ("len", "len"), ("", "x_size_0")],
)
def test_a_bound_goes_by_the_name_in_the_model(load, label, name):
    model = parsed("g (float[N] x) => (float y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = label
    for _ in ("cold", "from the cache"):
        main = load(model, {name: 3})
        assert_array_equal(main(normal(2)), -normal(2))
        with pytest.raises(mlgraph.InputError, match="past its bound of 3"):
            main(normal(4))


def test_a_sum_of_sizes_is_checked_and_takes_no_bound(load):
    model = parsed("g (float[a] x, float[b] y, float[c] z) => (float w) { w = Concat<axis = 0>(x, y, z) }")
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "a + b"
    with pytest.raises(mlgraph.InputError, match="must have 3 elements"):
        load(model, {"a": 4})(normal(1), normal(2), normal(4))
    with pytest.raises(mlgraph.InputError, match="is a sum of sizes"):
        load(model, {"a + b": 4})


@pytest.mark.parametrize(
    "node, operator",
    [("Squeeze(h)", "Squeeze"), ("Resize(h, , #[0.3, 1.0])", "Resize")],
)
def test_an_error_names_the_size_and_the_operator(load, node, operator):
    main = load(
        model_of(f"g (float[rows, 3] x) => (float z) {{ h = Neg(x)  y = {node}  z = Exp(y) }}"), {"rows": 9}
    )
    with pytest.raises(mlgraph.CompileError, match=rf"(?s)\(in {operator}, at node 'y'\).*bounds \(rows\)"):
        main(normal(7, 3))


def test_the_back_end_keeps_a_bound_where_an_input_decides_a_shape():
    model = parsed("g (float[N, 6] x, int64[3] shape) => (float y) { y = Reshape(x, shape) }")
    prepared = onnx_backend.prepare(model, "reference", bounds={"N": 4})
    for n in (1, 4):
        assert_array_equal(
            prepared.run([normal(n, 6), np.array([0, 2, -1])]).y, normal(n, 6).reshape(n, 2, 3)
        )
    assert len(prepared._bound) == 1


@pytest.mark.share(1 / 3)
@pytest.mark.parametrize(
    "nodes",
    [
        "at = NonZero(x)  t = Transpose(at)  y = GatherND(x, t)",
        "at = NonZero(x)  n = Shape(at)  y = ConstantOfShape(n)",
        "top = ReduceMax<keepdims = 0>(x, #[1])  big = Greater(top, #1.0)  y = Compress<axis = 0>(x, big)",
        "first = Gather(x, #0)  big = Greater(first, #0.0)  y = Compress(x, big)",
        "y = Unique(x)",
        "u, i, y = Unique<axis = 0>(x)",
        "u, i, j, y = Unique<axis = 1>(x)",
        "flat = Reshape(x, #[-1])  i = ArgMax(flat)  y = Slice(x, i, #[9], #[0])",
        "flat = Reshape(x, #[-1])  i = ArgMax(flat)  y = Slice(x, i, #[-9], #[0], #[-2])",
        "first = Gather(x, #0)  i = ArgMax(first)  k = Add(i, #1)  y, at = TopK(x, k)",
        """first = Gather(x, #0)  i = ArgMax(first)  rest = Sub(#[3], i)  sizes = Concat<axis = 0>(i, rest)
           z, y = Split<axis = 1>(x, sizes)""",
    ],
)
def test_a_size_from_the_data(served, nodes):
    calls = [[np.float32(tokens(n, 3) % 3)] for n in (1, 5, 6)] + [[np.zeros((2, 3), np.float32)]]
    served(model_of(f"g (float[N, 3] x) => (float y) {{ {nodes} }}"), {"N": 6}, *calls)


def test_unique_may_keep_the_order_of_first_occurrences(load):
    graph = "g (int64[N] x) => (int64 y, int64 i, int64 j, int64 n) { y, i, j, n = Unique<sorted = 0>(x) }"
    main = load(parsed(graph), {"N": 8})
    results = [each.tolist() for each in main(np.array([5, 2, 5, 9, 2, 5]))]
    assert results == [[5, 2, 9], [0, 1, 3], [0, 1, 0, 2, 1, 0], [3, 2, 1]]
    assert [each.shape for each in main(np.zeros(0, int))] == [(0,)] * 4


@pytest.mark.share(cpu=0, emulator=0)
def test_the_best_boxes_are_selected(served, device):
    graph = """g (float[B, N, 4] boxes, float[B, 2, N] scores) => (int64 y) {
        y = NonMaxSuppression(boxes, scores, #[3], #[0.1], #[-0.5]) }"""
    calls = [[normal(b, n, 4), normal(b, 2, n)] for b, n in [(1, 1), (2, 9), (1, 6)]]
    served(model_of(graph), {"B": 2, "N": 9}, *calls, device=device)


def test_a_size_may_come_from_constants_alone():
    graph = "g (float[20] x) => (float y) { h = Relu(table)  at = NonZero(h)  y = Gather(x, at) }"
    check(parsed(graph, table=np.arange(20) % 3 - 1), [normal(20)])


def test_an_input_that_ends_a_slice_may_be_an_array(load):
    main = load(model_of("g (float[5] x, int64[1] end) => (float y) { y = Slice(x, #[1], end) }"), {})
    for end in (0, 3, -1, 99):
        assert_array_equal(main(normal(5), np.array([end])), normal(5)[1:end])


def test_a_small_input_stays_data_if_only_its_values_lead_to_a_slice():
    graph = "g (float[5] x) => (float y) { i = ArgMax(x)  y = Slice(x, #[0], i) }"
    assert "x: f32[5]" in text_of(model_of(graph))


@pytest.mark.parametrize("node", ["y = ConstantOfShape(i)", "n = Squeeze(i)  y = Range(#0, n, #1)"])
def test_a_size_that_nothing_bounds_is_refused(node):
    assert "computed at run time" in refusal(
        model_of(f"g (float[N] x) => (float y) {{ i = ArgMax(x)  {node} }}")
    )
