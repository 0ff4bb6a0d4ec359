"""Optimisers on half weights: no step is lost, and a weight that is set from elsewhere goes on from there."""

import warnings

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal
from test_optimisers import adam, sgd

import mlgraph

CREEPING = """
state w = ones([3], bf16)
graph step() { sgd(w, ones([3], bf16), lr=2 ** -12) }
graph prune() { w[0] := 0 }"""


def reference(text):
    return mlgraph.loads(text, device="reference")


def test_small_steps_add_up_as_in_f32(loads):
    """The squares of these gradients vanish in f16, and no one step would move a weight."""
    model = loads("""
        state a = array([1, -2, 0.5], bf16)
        state b = array([1, -2, 0.5], f16)
        state c = array([1, -2, 0.5], f32)
        graph step(g: f16[3], rate: bf16) {
            sgd(a, g, lr=1.0, momentum=0.5, weight_decay=1e-4)
            adam([b, c], [g, g], lr=rate, weight_decay=0.1)
        }""")
    gradients = np.random.default_rng(0).uniform(2e-5, 1e-4, (24, 3)).astype(np.float16)
    for each in gradients:
        model.step(each, 2**-14)
    start, gradients = np.array([1, -2, 0.5]), gradients.astype(float)
    by_adam = adam(start, gradients, 2**-14, weight_decay=0.1)
    right = {"a": sgd(start, gradients, 1.0, 0.5, 1e-4), "b": by_adam, "c": by_adam}
    for name, (weight, slots) in right.items():
        exact = model.state[name if name == "c" else f"{name}.master"]
        assert_allclose(exact, weight, rtol=1e-5)
        assert_array_equal(model.state[name], exact.astype(model.state[name].dtype))
        assert (model.state[name] != start).all()
        for slot, value in slots.items():
            assert model.state[f"{name}.{slot}"].dtype == np.float32
            assert_allclose(model.state[f"{name}.{slot}"], value, rtol=1e-4, atol=1e-10 * (slot != "v"))
    assert "c.master" not in model.state


def test_a_weight_that_is_set_goes_on_from_its_new_value(tmp_path):
    model = reference(CREEPING)
    model.state.export(tmp_path / "start")
    model.step()
    model.state["w"] = [1, 1, 2**-10]
    model.prune()
    model.step()
    assert (model.state["w.master"] * 2**12).tolist() == [-1, 2**12 - 2, 3]
    model.state.load(tmp_path / "start")
    model.step()
    assert (model.state["w.master"] * 2**12).tolist() == [2**12 - 1] * 3


def test_a_resumed_run_keeps_the_steps_that_have_not_shown_yet(tmp_path):
    model, resumed = reference(CREEPING), reference(CREEPING)
    for _ in range(6):
        model.step()
    model.state.save(tmp_path / "run")
    resumed.state.load(tmp_path / "run")
    assert resumed.state["w"].tolist() == [1] * 3
    for _ in range(6):
        resumed.step()
    assert resumed.state["w"].tolist() == [1 - 2**-8] * 3


def test_clipping_takes_a_norm_that_f16_could_not_hold():
    model = reference("graph clip(a: f16[N], b: bf16[2]) { return clip_by_norm([a, None, b], 3) }")
    a, _, b = model.clip(np.full(70_000, 60_000), [0, 60_000])
    assert (a.dtype, b.dtype) == (np.float16, bfloat16)
    assert_allclose(a.astype(float), 3 / np.sqrt(70_001), rtol=2**-11)


@pytest.mark.parametrize(
    ("update", "warns"),
    [
        ("w := w - 0.1 * grad(loss, w)", True),
        ("w := (1 - lr) * w - lr * grad(loss, w)", True),
        ("w[rows] := w[rows] - lr * grad(loss, w)[rows]", True),
        ("for i in range(3) { descend(w, grad(sum(w * w), w)) }", True),
        ("w := stepped(w, grad(loss, w))", True),
        ("w := clip(w - 0.1 * grad(loss, w), -1, 1)", True),
        ("w := 0.99 * (w - 0.1 * grad(loss, w))", True),
        ("w := where(isfinite(loss), w - lr * grad(loss, w), w)", True),
        ("v = w; for i in range(rows[1]) { v -= 0.1 * grad(sum(v * v), v) }; w := v", True),
        ("v = cast(w, f32); w := v - lr * grad(sum(v * v), v)", True),
        ("sgd(w, grad(loss, w), lr); w := clip(w, -1, 1)", False),
        ("w := cast(stepped(w, grad(loss, w)), bf16)", False),
        ("w := cast(w - 0.1 * grad(loss, w), bf16)", False),
        ("wide := wide - lr * grad(loss, w); w := wide", False),
        ("w := 1 + grad(loss, w)", False),
        ("w := w + 1", False),
        ("sgd(w, grad(loss, w), lr); adam(w, w)", False),
    ],
)
def test_a_step_written_by_hand_gets_a_warning(update, warns):
    model = reference(f"""
        state w = ones([3], bf16)
        state wide = ones([3])
        graph stepped(p, g) {{ return p - 0.1 * g }}
        graph descend(p, g) {{ p := p - 0.1 * g }}
        graph step(lr: f32, rows: i64[2]) {{ loss = sum(w * w); {update} }}""")
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        model.step(0.1, [0, 2])
    assert ["a half-precision state is added to here" in str(each.message) for each in given] == [
        True
    ] * warns
