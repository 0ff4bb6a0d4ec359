"""Activations, `rms_norm` and the loss against PyTorch, and what they refuse."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import mlgraph

RNG = np.random.default_rng(0)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def with_gradient(result, x):
    """PyTorch's result, and the gradient of the sum of its squares."""
    x.grad = None
    (result**2).sum().backward()
    return result.detach().numpy(), x.grad.numpy()


def graph_with_gradients(parameters, calls):
    pairs = f"[[y, grad(sum(y ** 2), x)] for y in [{', '.join(calls)}]]"
    return f"graph f({parameters}) {{ return {pairs} }}"


def test_exact_gelu_keeps_its_digits_in_the_negative_tail(loads):
    x = np.linspace(-12, 4, 65, dtype=np.float32)
    right = x * scipy.special.ndtr(x.astype(float))
    assert_allclose(loads("graph f(x) { return gelu(x, approximate='none') }").f(x), right, rtol=1e-6)


def test_rms_norm_takes_the_calls_of_layer_norm_and_of_pytorch(torch):
    x, w = 1e-3 * RNG.standard_normal((2, 3, 5), "f"), RNG.standard_normal(5, "f")
    theirs, gain = torch.tensor(x, requires_grad=True), torch.tensor(w)
    calls = {
        "rms_norm(x)": ([5],),
        "rms_norm(x, 1e-6)": ([5], None, 1e-6),
        "rms_norm(x, weight=w, eps=1e-6)": ([5], gain, 1e-6),
        "rms_norm(x, 5, w)": ([5], gain),
        "rms_norm(x, [3, 5], None, 1e-5)": ([3, 5], None, 1e-5),
    }
    results = mlgraph.loads(graph_with_gradients("x, w", calls), "reference").f(x, w)
    for (call, arguments), ours in zip(calls.items(), results, strict=True):
        right = with_gradient(torch.nn.functional.rms_norm(theirs, *arguments), theirs)
        for actual, expected in zip(ours, right, strict=True):
            assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max(), err_msg=call)


@pytest.mark.parametrize(
    ("labels", "ignored"),
    [
        (np.array([3, -100, 0, 2]), -100),
        (np.uint8([3, 255, 0, 2]), 255),
        (np.int32([3, 0, 0, 2]), 0),
        (RNG.dirichlet(np.ones(5), 4), -100),
    ],
    ids=["padding", "bytes", "a class", "probabilities"],
)
def test_cross_entropy_agrees_with_pytorch(torch, labels, ignored):
    x = RNG.standard_normal((4, 5))
    options = [(smoothing, reduction) for smoothing in (0, 0.2) for reduction in ("mean", "sum", "none")]
    calls = [f"cross_entropy(x, labels, {ignored}, {s}, '{r}')" for s, r in options]
    results = mlgraph.loads(graph_with_gradients("x, labels", calls), "reference").f(x, labels)
    logits = torch.tensor(x, requires_grad=True)
    target = torch.tensor(labels if labels.ndim == 2 else labels.astype(np.int64))
    for (smoothing, reduction), ours in zip(options, results, strict=True):
        loss = torch.nn.functional.cross_entropy(
            logits, target, ignore_index=ignored, label_smoothing=smoothing, reduction=reduction
        )
        for actual, expected in zip(ours, with_gradient(loss, logits), strict=True):
            assert_allclose(actual, expected, atol=1e-12, err_msg=f"{smoothing} {reduction}")


def test_a_smoothing_of_zero_at_run_time_allows_classes_that_are_ruled_out():
    f = mlgraph.loads(
        "graph f(x, y, s: f32) { return cross_entropy(x, y, label_smoothing=s) }", "reference"
    ).f
    x, labels = np.float32([[0, 0, -np.inf]]), np.array([1])
    assert_allclose([f(x, labels, 0), f(x, labels, 0.1)], [np.log(2), np.inf], rtol=1e-6)


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_the_loss_and_its_gradient_store_nothing_as_large_as_the_logits(target):
    text = """graph f(x, labels) {
        loss = cross_entropy(x, labels, ignore_index=0, label_smoothing=0.1)
        return loss, grad(loss, x)
    }"""
    x = np.zeros((64, 1000), "f")
    report = mlgraph.loads(text, target).f.explain(x, np.zeros(64, int)).to_dict()
    assert report["arena_bytes"] < x.nbytes / 10


def test_a_large_vocabulary_is_read_for_its_maximum_its_sums_and_its_gradient():
    text = "graph f(x, labels) { loss = cross_entropy(x, labels); return loss, grad(loss, x) }"
    x = np.broadcast_to(np.float32(0), (1024, 50304))
    kernels = mlgraph.loads(text, "emulator").f.explain(x, np.zeros(1024, int)).to_dict()["kernels"]
    assert sum(each["operations"] >= x.size for each in kernels) == 3
    assert sum(each["bytes"] for each in kernels) < 4.1 * x.nbytes


@pytest.mark.parametrize("source", ["w[tokens]", "x @ w"])
def test_a_norm_keeps_only_its_input_for_the_gradient(source):
    """The sum is made by one kernel with the norm, after a table's rows or a product in cuBLAS."""
    text = f"""graph f(x, w, tokens, gain) {{
        y = (layer_norm({source} + exp(x)) * gain) @ w
        return grad(sum(y * y), [gain, x])
    }}"""
    x, w = np.zeros((8192, 768), "f"), np.zeros((768, 768), "f")
    fused = mlgraph.loads(text, "emulator").f.emit("fused", x, w, np.zeros(8192, int), w[0])
    (norm,) = (each for each in fused.split("mlg_kernel.fused") if '"sqrt"' in each)
    assert norm.partition(" do ")[0].count("f32[8192, 768]") == 3  # exp(x), the sum, and the result


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("gelu(x, True)", "approximate must be 'tanh' or 'none'"),
        ("layer_norm(x, [3])", "it takes no shape"),
        ("rms_norm(x, x[0])", r"name a gain, as in rms_norm\(x, weight=w\)"),
        ("rms_norm(x, [2])", "does not fit the last axes"),
        ("rms_norm(x, weight=x)", "does not have the shape"),
        ("cross_entropy(x, [0, 1], reduction='batchmean')", "must be 'mean', 'sum' or 'none'"),
        ("cross_entropy(x, [0, 1], label_smoothing=2)", "between 0 and 1"),
        ("cross_entropy(x, [0, 1], x[0])", "ignore_index"),
        ("cross_entropy(x, x, ignore_index=1)", "these labels are probabilities"),
        ("cross_entropy(x, [0, -100], ignore_index=-1)", "the label -100 is out of range"),
    ],
)
def test_a_bad_call_names_its_cause(call, message):
    with pytest.raises(mlgraph.Error, match=message):
        mlgraph.loads(f"graph f(x) {{ return {call} }}", "reference").f(np.ones((2, 3), "f"))
