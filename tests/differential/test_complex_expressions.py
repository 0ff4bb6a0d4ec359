"""Random expressions in complex numbers against NumPy, and their gradients against finite differences."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

# All keep a square matrix square, and stay away from poles and cuts, where differences say nothing.
FORMS = [
    "({} + {})", "({} - {})", "({} * {})", "({} / (2j + tanh(real({}))))", "({} @ {} / 3)", "conj({})",
    "(-{})", "real({})", "imag(1j + {})", "abs(0.1j + {})", "({} ** 2 / 4)", "exp(1j * real({}))",
    "sin({} / 3)", "log(1 + 1j * real({}))", "sqrt(1j + imag({}))", "where(x > 0, {}, {})", "transpose({})",
    "{}[::-1]", "{}[[2, 0, 0]]", "cumsum({}, 1)", "cumprod({} / 2, 0)", "(mean({}, 0) + {})",
    "(prod({} / 2, 1) * {})", "concatenate([{}[:1], {}[1:]])", "triu({})", "twice(lambda a: a * w / 2, {})",
    "(1.5j * {})", "({} if x[0, 0] > 0 else 1j * {})",
]  # fmt: skip
TWICE = "graph twice(f, a) { a = a + 0j; for i in range(2) { a = f(a) }; return a }"
STEP = 1e-6


def expression(rng, depth):
    if not depth:
        return rng.choice(["z", "w", "x"])
    form = rng.choice(FORMS)
    return form.format(*(expression(rng, depth - rng.integers(1, depth + 1) ** (n > 0)) for n in range(2)))


def in_numpy(text, inputs):
    return eval(text, vars(np) | {"twice": lambda f, a: f(f(a + 0j))} | dict(zip("zwx", inputs)))


@pytest.mark.parametrize("seed", range(int(os.environ.get("COMPLEX_SEEDS", "1"))))
def test_values_and_gradients(loads, device, seed):
    rng = np.random.default_rng([seed, len(device)])
    texts = [expression(rng, 4) for _ in range(20 if device == "reference" else 2)]
    lines = [f"y = {x}; results += [[y, grad(sum(real(u * y)), [z, w, x], True)]]" for x in texts]
    model = loads("\n".join([TWICE, "graph f(z, w, x, u) { results = []", *lines, "return results }"]))

    def draw():
        z, w, x = rng.normal(size=(3, 3, 3)) + 1j * rng.normal(size=(3, 3, 3))
        return z, w, x.real

    inputs, directions, weights = draw(), draw(), draw()[0]
    for text, (value, gradients) in zip(texts, model.f(*inputs, weights), strict=True):
        assert_allclose(value, in_numpy(text, inputs), 1e-10, 1e-12, err_msg=text)
        high, low = (in_numpy(text, [x + t * v for x, v in zip(inputs, directions)]) for t in (STEP, -STEP))
        slope = sum(np.vdot(*pair).real for pair in zip(gradients, directions))
        assert_allclose(slope, (weights * (high - low)).real.sum() / (2 * STEP), 1e-5, 1e-6, err_msg=text)
