"""Building IR in Python, and running it."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy.sparse import csr_array
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.passes import ModulePass

import mlgraph
from mlgraph.dialects import parse_module, print_module
from mlgraph.dialects import tensor as t
from mlgraph.transforms import STAGES, Advance

VECTOR, INDEX = t.TensorType.of("f32", [3]), t.TensorType.of("i64")
X = np.array([0.5, -1, 2], np.float32)


def function(name, types, body, **properties):
    block = Block(arg_types=types)
    builder = t.Builder(block)
    builder.insert(t.YieldOp(*body(builder, *block.args)))
    return t.FuncOp(name, block, **properties)


def with_gradient():
    square = function("square", [VECTOR], lambda b, x: [b.map("multiply", x, x)])

    def main(b, x):
        y = b.reduce(b.map("sin", b.add(t.CallOp(square, [x]))), "sum", [0])
        return y, b.add(t.GradOp(y, [x]))

    return ModuleOp([square, function("main", [VECTOR], main, parameters=["x"])])


def emitted(text, *args, stage="tensor"):
    return parse_module(mlgraph.loads(text, device="cpu").main.emit(stage, *args))


def test_every_function_runs_and_the_module_is_left_alone(device):
    module = with_gradient()
    before = print_module(module)
    model = mlgraph.from_module(module, device)
    y, slope = model.main(x=X)
    np.testing.assert_allclose(y, np.sin(X * X).sum(), rtol=1e-5)
    np.testing.assert_allclose(slope, 2 * X * np.cos(X * X), rtol=1e-5)
    np.testing.assert_array_equal(model.square(X), X * X)
    assert print_module(module) == before


def test_later_changes_to_the_module_do_not_reach_the_model():
    module = with_gradient()
    model = mlgraph.from_module(module, "reference")
    next(op for op in module.walk() if isinstance(op, t.MapOp)).properties["fn"] = t.Text("add")
    np.testing.assert_array_equal(model.square(X), X * X)


def test_functions_share_state_and_a_failed_call_keeps_it(device, tmp_path):
    def bump(b, i, w):
        return [b.map("add", w, b.broadcast(b.add(t.GatherOp(w, i, 0)), [3]))]

    update = function("bump", [INDEX, VECTOR], bump, reads=["w"], writes=["w"])
    peek = function(
        "peek", [VECTOR], lambda b, w: b.insert(t.CallOp(update, [b.full(INDEX, 0), w])), reads=["w"]
    )
    model = mlgraph.from_module(ModuleOp([t.StateOp.of("w", VECTOR, [1, 2, 3]), update, peek]), device)
    assert model.bump(2) is None
    assert model.peek().tolist() == [8, 9, 10]
    for outside in (3, -1):
        with pytest.raises(mlgraph.RunError, match=rf"gather: the index {outside} is not in range\(3\)"):
            model.bump(outside)
    assert model.state["w"].tolist() == [4, 5, 6]


def test_offsets_and_sparse_arrays_are_checked(device):
    def sliced(b, x, i):
        return [b.add(t.SliceOp(x, [1], [-1], [2], {0: i}))]

    def product(b, x, starts, columns):
        return [b.add(t.SparseProductOp(b.reshape(x, [3, 1]), [starts, columns, x]))]

    arrays = [VECTOR, t.TensorType.of("i64", [2]), t.TensorType.of("i32", [3])]
    module = ModuleOp([function("sliced", [VECTOR, INDEX], sliced), function("product", arrays, product)])
    model = mlgraph.from_module(module, device)
    assert model.sliced(X, 1).tolist() == [2, -1]
    assert model.product(X, [0, 3], [0, 1, 2]) == X @ X
    with pytest.raises(mlgraph.RunError, match="offset 2"):
        model.sliced(X, 2)
    with pytest.raises(mlgraph.RunError, match="row start 4"):
        model.product(X, [0, 4], [0, 1, 2])
    with pytest.raises(mlgraph.RunError, match="column 3"):
        model.product(X, [0, 3], [0, 3, 2])


@pytest.mark.parametrize("stage", ["tensor", "optimized"])
def test_the_frontends_own_ir_runs(stage):
    text = """
        state w = random_normal([3])
        graph main(x: f32[3]) {
            for i in range(3) { x = tanh(x * w[i]) + random_uniform([3]) }
            w := w - grad(sum(x), w)
            return x, [sum(x), None]
        }"""
    direct = mlgraph.loads(text, device="reference", seed=4)
    model = mlgraph.from_module(emitted(text, stage=stage), "reference", seed=4)
    with pytest.raises(mlgraph.InputError, match="no starting value for w"):
        model.main(X)
    model.state["w"] = direct.state["w"]
    for _ in range(2):
        (x, (_, nothing)), (expected, _) = model.main(X), direct.main(X)
        np.testing.assert_allclose(x, expected, rtol=1e-5)
        assert nothing is None


def test_sparse_arguments():
    a, other = csr_array(np.diag(X)), csr_array(np.ones((3, 3), np.float32))
    product = emitted("graph main(a: sparse f32[3, 3], x: f32[3]) { return a @ x }")
    np.testing.assert_array_equal(mlgraph.from_module(product, "reference").main(other, X), other @ X)
    model = mlgraph.from_module(emitted("graph main(a) { return sum(a.values) }", a), "reference")
    assert model.main(a) == X.sum()
    assert model.main(other) == 9
    with pytest.raises(mlgraph.InputError, match="must have at most 9 stored values"):
        model.main(csr_array((np.ones(10, np.float32), [0] * 10, [0, 10, 10, 10]), (3, 3)))
    text = str(product).replace("[?]", "[3]")
    model = mlgraph.from_module(parse_module(text), "reference")
    np.testing.assert_array_equal(model.main(a, X), a @ X)
    with pytest.raises(mlgraph.InputError, match="must have 3 stored values, but it has 9"):
        model.main(other, X)


def test_mistaken_calls():
    placed = with_gradient()
    Advance("placed").apply(None, placed)
    with pytest.raises(mlgraph.CompileError, match="this module is placed"):
        mlgraph.from_module(placed)
    with pytest.raises(mlgraph.InputError, match="parse_module"):
        mlgraph.from_module("builtin.module {}")
    with pytest.raises(mlgraph.InputError, match="no consts"):
        mlgraph.from_module(with_gradient(), consts={"N": 1})
    with pytest.raises(mlgraph.InputError, match=r"must be f32\[3\]"):
        mlgraph.from_module(with_gradient(), "reference").main([1, 2])
    for passes, message in [
        ({"optimised": Swap()}, "did you mean 'optimized'"),
        ({"fused": Swap}, "an instance"),
        ([Swap()], "maps stages to passes"),
    ]:
        with pytest.raises(mlgraph.InputError, match=message):
            mlgraph.from_module(with_gradient(), passes=passes)


def test_a_value_from_outside_is_refused_and_gains_no_use():
    stray = t.ConstantOp(1, VECTOR).results[0]
    module = ModuleOp([function("main", [], lambda b: [stray])])
    with pytest.raises(mlgraph.CompileError, match="not in this module"):
        mlgraph.from_module(module)
    assert len(list(stray.uses)) == 1


@dataclass(frozen=True)
class Swap(ModulePass):
    """Turns each `sin` into another function, at any stage."""

    name = "swap"
    into: str = "cos"

    def apply(self, ctx, op):
        for each in op.walk():
            if each.properties.get("fn") == t.Text("sin"):
                each.properties["fn"] = t.Text(self.into)


SINE = "graph main(x: f32[3]) { return sin(x) }"


@pytest.mark.parametrize("stage", STAGES)
def test_a_pass_at_each_stage_takes_effect_and_stays_out_of_the_cache(stage):
    for passes, expected in [({stage: [Swap()]}, np.cos), (None, np.sin), ({stage: Swap("exp")}, np.exp)]:
        model = mlgraph.loads(SINE, device="cpu", passes=passes)
        np.testing.assert_allclose(model.main(X), expected(X), rtol=1e-5)


def test_the_reference_device_runs_only_the_passes_at_tensor():
    model = mlgraph.loads(SINE, device="reference", passes={"tensor": Swap()})
    np.testing.assert_allclose(model.main(X), np.cos(X), rtol=1e-5)
    model = mlgraph.loads(SINE, device="reference", passes={"optimized": Swap()})
    np.testing.assert_allclose(model.main(X), np.sin(X), rtol=1e-5)


@pytest.mark.parametrize("stage", STAGES)
def test_a_pass_that_breaks_the_module_is_named(stage, monkeypatch):
    monkeypatch.delenv("MLGRAPH_VERIFY")
    with pytest.raises(mlgraph.CompileError, match=rf"<string>:1:.*after swap, added to the {stage} stage"):
        mlgraph.loads(SINE, device="cpu", passes={stage: Swap("sine")}).main(X)
