"""The optimisers against their formulas, over several steps."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

PROGRAM = """
    state w = array([[1, -2, 0.5], [3, 0, -1]], {dtype})
    state layer = record(b=array(2, {dtype}))
    graph step(dw, db) {{
        {optimiser}([w, layer], [dw, [db]], {options})
    }}"""


def sgd(p, gradients, lr, momentum=0, weight_decay=0):
    velocity = 0
    for g in gradients:
        velocity = momentum * velocity + g + weight_decay * p
        p = p - lr * velocity
    return p, {"velocity": velocity} if momentum else {}


def adam(p, gradients, lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0):
    m = v = 0
    for t, g in enumerate(gradients, 1):
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
        p = p - lr * (m / (1 - beta1**t) / (np.sqrt(v / (1 - beta2**t)) + eps) + weight_decay * p)
    return p, {"m": m, "v": v, "t": t}


@pytest.mark.parametrize(
    ("formula", "dtype", "options"),
    [
        (sgd, "f32", {"lr": 0.1}),
        (sgd, "f64", {"lr": 0.1, "momentum": 0.9}),
        (sgd, "f64", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.2}),
        (adam, "f32", {}),
        (adam, "f32", {"lr": 0.5, "beta1": 0, "beta2": 0}),
        (adam, "f64", {"lr": 0.1, "beta1": 0.5, "beta2": 0.8, "eps": 0.01, "weight_decay": 0.2}),
    ],
)
def test_steps_follow_the_formula(loads, formula, dtype, options):
    spelt = ", ".join(f"{name}={value}" for name, value in options.items())
    model = loads(PROGRAM.format(dtype=dtype, optimiser=formula.__name__, options=spelt))
    starts = {name: model.state[name] for name in ("w", "layer.b")}
    rng = np.random.default_rng(0)
    gradients = {name: rng.normal(size=(5, *p.shape)).astype(p.dtype) for name, p in starts.items()}
    gradients["w"][:, 0, 0] = 0
    for pair in zip(*gradients.values()):
        model.step(*pair)
    right = {}
    for name, start in starts.items():
        right[name], slots = formula(start.astype(float), gradients[name].astype(float), **options)
        right |= {f"{name}.{slot}": value for slot, value in slots.items()}
    assert set(model.state) == set(right)
    for name, value in right.items():
        assert_allclose(model.state[name], value, rtol=2e-6 if dtype == "f32" else 1e-12, err_msg=name)


def test_learning_rate_may_follow_a_schedule(loads):
    model = loads("""
        state w = 1.0
        state steps = 0
        graph step() { steps := steps + 1; sgd(w, grad(w * w, w), lr=0.25 / steps) }""")
    model.step()
    model.step()
    assert model.state["w"] == (1 - 0.5) * (1 - 0.25)
