"""`batch_norm` and its running statistics."""

import numpy as np
import pytest

import mlgraph
from mlgraph.core.signature import Dense

LAYER = """
state layer = record(mean=zeros([3]), var=ones([3]), weight=array([1.0, 2, -1]), bias=array([0.0, 1, 2]))

graph normalised(x, training) {
    return batch_norm(x, layer.mean, layer.var, layer.weight, layer.bias, training, momentum=0.25)
}
graph train(x) {
    y = normalised(x, True)
    return y, grad(sum(y ** 3), x), grad(sum(y ** 3), layer.weight)
}
graph evaluate(x) { return normalised(x, False) }
"""


def test_batch_norm_follows_pytorch(device):
    torch = pytest.importorskip("torch")
    model, peer = mlgraph.loads(LAYER, device=device), torch.nn.BatchNorm2d(3, momentum=0.25)
    peer.weight.data, peer.bias.data = torch.tensor([1.0, 2, -1]), torch.tensor([0.0, 1, 2])
    for x in np.random.default_rng(0).normal(2, 3, (2, 4, 3, 5, 6)).astype("f"):
        y = peer(tensor := torch.tensor(x, requires_grad=True))
        expected = y.detach(), *torch.autograd.grad((y**3).sum(), [tensor, peer.weight])
        for ours, theirs in zip(model.train(x), expected):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(model.evaluate(x), peer.eval()(tensor).detach(), rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(model.state["layer.mean"], peer.running_mean, rtol=1e-5)
    np.testing.assert_allclose(model.state["layer.var"], peer.running_var, rtol=1e-5)


@pytest.mark.parametrize("shape", [(40, 3), (4, 3, 50)])
def test_a_large_mean_costs_the_variance_no_digits(shape):
    x = np.random.default_rng(0).normal(1e4, 1, shape).astype("f")
    y = mlgraph.loads("graph f(x) { return batch_norm(x, None, None, training=True, eps=0) }", "cpu").f(x)
    axes, exact = (0, *range(2, x.ndim)), x.astype(float)
    expected = (exact - exact.mean(axes, keepdims=True)) / exact.std(axes, keepdims=True)
    np.testing.assert_allclose(y, expected, atol=2e-3)  # the mean itself is rounded to 1e-3
    np.testing.assert_allclose(y.std(axes, dtype=float), 1, rtol=1e-5)


@pytest.mark.parametrize(
    "normalised",
    [
        "batch_norm(z, None, None, training=True)",
        "(z - mean(z, [0, 2], keepdims=True)) / sqrt(var(z, [0, 2], keepdims=True) + 1e-5)",
    ],
)
def test_a_layer_keeps_one_tensor_for_its_gradient(normalised):
    text = f"""graph f(x, w) {{
        unroll for n in range(4) {{ z = conv1d(x, w); x = relu({normalised}) }}
        return grad(sum(x * x), w)
    }}"""
    facts = (
        mlgraph.loads(text, "cpu").f.explain(Dense("f32", (8, 16, 4096)), Dense("f32", (16, 16, 3))).to_dict()
    )
    assert facts["arena_bytes"] < (4 + 1.2) * 4 * (8 * 16 * 4096)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("batch_norm(ones([3]), None, None, training=True)", "expected .batch, channels"),
        ("batch_norm(ones([1, 3]), None, None, training=True)", "more than one value for each channel"),
        ("batch_norm(ones([2, 3]), None, None)", "the running statistics are needed"),
        ("batch_norm(ones([2, 3]), zeros([3]), None)", "both running statistics"),
        ("batch_norm(ones([2, 3]), zeros([2]), ones([2]))", "the channels of .* do not fit"),
        ("batch_norm(ones([2, 3]), zeros([3]), ones([3]), training=True)", "state"),
        ("batch_norm(ones([2, 3], c64), None, None, training=True)", "needs real numbers"),
        ("group_norm(ones([2, 3]), 2)", "do not make 2 groups"),
    ],
)
def test_wrong_arguments_are_named(call, message):
    with pytest.raises(mlgraph.Error, match=message):
        mlgraph.loads(f"graph main() {{ return {call} }}", device="reference").main()
