"""Logarithms of softmaxes, sigmoids and sums of exponentials, against SciPy's stable functions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, log_expit, log_softmax, logsumexp, softmax

import mlgraph

Z = np.float32([[0, 110, -3], [-120, 17, 2]])
PICKS = np.array([0, 0])
HELPERS = """
graph model(z) { return sigmoid(z) }
graph chances(z) { return softmax(z) }
graph miss(p) { return log(1 - p) }
graph same(p) { return p }
"""


def log_sigmoid(z):
    return log_expit(z), expit(-z)


def log_complement(z):
    return log_expit(-z), -expit(z)


def softplus(z):
    return -log_expit(-z), expit(z)


def log_chances(z):
    return log_softmax(z, 1), 1 - 3 * softmax(z, 1)


def log_first_chance(z):
    return log_softmax(z, 1)[:, 0], np.eye(3)[0] - softmax(z, 1)


def log_sum(z):
    return logsumexp(z, 1), softmax(z, 1)


FORMS = {
    "log(sigmoid(z))": log_sigmoid,
    "log(1 / (1 + exp(-z)))": log_sigmoid,
    "log(-sigmoid(z) + 1)": log_complement,
    "log(exp(z) / (exp(z) + 1))": log_sigmoid,
    "log(same(same(model(z))))": log_sigmoid,
    "log(sigmoid(z) if i[0] == 0 else z)": log_sigmoid,
    "log(stack([sigmoid(z), z])[0])": log_sigmoid,
    "log(1 - sigmoid(z))": log_complement,
    "log1p(-sigmoid(z))": log_complement,
    "miss(model(z)) + miss(0 * stop_gradient(z))": log_complement,
    "log(where(z > 200, sigmoid(z), 1 - sigmoid(z.T).T))": log_complement,
    "log(1 + exp(z))": softplus,
    "log(exp(z.T) + 1).T": softplus,
    "log1p(exp(z))": softplus,
    "log(softmax(z))": log_chances,
    "log(exp(z) / sum(exp(z), 1, keepdims=True))": log_chances,
    "log(softmax(z))[:, 0]": log_first_chance,
    "log(chances(z)[arange(2), i])": log_first_chance,
    "log(take_along_axis(softmax(z), i[:, None]))[:, 0]": log_first_chance,
    "log(exp(z[:, 0]) / sum(exp(z), 1))": log_first_chance,
    "log(sum(exp(z), 1))": log_sum,
    "log(sum(exp(z).T, 0, keepdims=True)[0])": log_sum,
    "log(sum(exp(z - max(z)), 1)) + max(z)": log_sum,
    "log(mean(exp(z), 1)) + log(3)": log_sum,
}


def test_values_and_gradients(loads):
    cases = "".join(
        f"graph case{number}(z, i) {{ y = {form}; return y, grad(sum(y), z) }}\n"
        for number, form in enumerate(FORMS)
    )
    calls = ", ".join(f"case{number}(z, i)" for number in range(len(FORMS)))
    results = loads(f"{HELPERS}{cases}graph main(z, i) {{ return {calls} }}").main(Z, PICKS)
    for (form, oracle), result in zip(FORMS.items(), results, strict=True):
        for actual, expected in zip(result, oracle(np.float64(Z)), strict=True):
            assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, err_msg=form)


def test_a_gradient_by_the_probabilities_is_still_by_them(loads):
    model = loads("graph main(z) { p = sigmoid(z); return grad(sum(log(p)), p) }")
    assert_allclose(model.main(np.float32([0, 1])), 1 / expit([0, 1]), rtol=1e-6)


def test_infinities_keep_their_values(loads):
    model = loads("graph main(z) { return log(sum(exp(z), 1)), log(sigmoid(z[:, 0])) }")
    total, single = model.main(np.float32([[-np.inf, -np.inf], [np.inf, 0]]))
    assert (total.tolist(), single.tolist()) == ([-np.inf, np.inf], [-np.inf, 0])


@pytest.mark.parametrize(
    "form",
    [
        "log(sum(exp(z), 0))", "log(mean(exp(z)))", "log(softmax(z)[1:, ::-1])", "log(1 - sigmoid(z))",
        "log(exp(z) * (1 / sum(exp(z), 0)))", "log(vmap(softmax)(z))", "log(softmax(reshape(z, [-1])))",
        "log(ones_like(z)[1:] + exp(z[1:]))", "log(mean(exp(z)[z > 0]))",
        "log(pad(ones_like(z), [[0, 1], [0, 0]]) + exp(pad(z / 99, [[0, 1], [0, 0]])))",
    ],
)  # fmt: skip
def test_padding_hides_no_form(form):
    text = f"graph main(z: f32[B, T]) {{ y = {form}; return y, grad(sum(y), z) }}"
    static, bounded = (mlgraph.loads(text, "reference", bounds=x).main(Z) for x in ({}, {"B": 4, "T": 5}))
    for actual, expected in zip(bounded, static):
        assert np.isfinite(actual).all()
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_it_can_be_disabled(loads):
    assert loads("graph main(z) { return log(1 + exp(z)) }", disable="stabilize").main(Z)[0, 1] == np.inf


@pytest.mark.parametrize("form", ["log_softmax(z)", "logsumexp(z, 1)", "softplus(z)", "log(1 + z)"])
def test_what_is_stable_is_left_alone(form):
    text = f"graph main(z) {{ return {form} }}"
    texts = [mlgraph.loads(text, "cpu", disable=each).main.emit("c", Z) for each in ([], ["stabilize"])]
    assert texts[0] == texts[1]
