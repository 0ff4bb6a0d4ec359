"""Attention in half types and under `precision`: what is found, what is rounded, and the tensor cores."""

import re

import numpy as np
import pytest
from families.attention import attention
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph

KINDS = {"f16": np.float16, "bf16": bfloat16, "f32": np.float32}


def normal(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(KINDS[dtype]) for shape in shapes]


def graph_of(body, dtypes, shapes, **options):
    named = zip(["q", "k", "v", "dy", "bias"], dtypes, shapes)
    parameters = ", ".join(f"{name}: {dtype}{list(shape)}" for name, dtype, shape in named)
    return mlgraph.loads(f"graph f({parameters}) {{ {body} }}", **options).f


def error_of(got, wanted):
    return np.linalg.norm(np.asarray(got, float) - wanted) / np.linalg.norm(wanted)


def uses_tensor_cores(report):
    return "use-tensor-cores" in [each["name"] for each in report["rewrites"]]


def test_values_and_gradients_are_pytorchs(compiled_device, has_tensor_cores):
    """No size is a multiple of a block or of a fragment, heads share their keys, and a bias is learned."""
    torch = pytest.importorskip("torch")
    shapes = (4, 330, 24), (2, 410, 24), (2, 410, 8), (4, 330, 8), (410,)
    body = "y = attention(q, k, v, bias, causal=True); return [y] + vjp(y, [q, k, v, bias], dy)"
    graph, arguments = graph_of(body, ["bf16"] * 5, shapes, device=compiled_device), normal("bf16", *shapes)
    q, k, v, dy, bias = (torch.tensor(each.astype(float), requires_grad=True) for each in arguments)
    mask = bias + torch.full((330, 410), -np.inf).triu(1)
    y = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    for got, wanted in zip(graph(*arguments), (y, *torch.autograd.grad(y, [q, k, v, bias], dy)), strict=True):
        assert got.dtype == bfloat16 and error_of(got, wanted.detach().numpy()) < 2**-8
    assert uses_tensor_cores(graph.explain(*arguments).to_dict()) == has_tensor_cores


def test_f16_neither_overflows_in_the_sums_nor_underflows_in_the_gradient(compiled_device):
    """The unnormalised output is 200 times the largest f16, and its gradient far below the least."""
    shapes = (16, 8), (2048, 8), (2048, 8), (16, 8)
    q, k, v, dy = (
        np.zeros(shapes[0], "e"),
        *(np.full(x, y, "e") for x, y in zip(shapes[1:], (1, 6400, 2**-15))),
    )
    body = "y = softmax(q @ k.T) @ v; return y, vjp(y, v, dy)"
    y, dv = graph_of(body, ["f16"] * 4, shapes, device=compiled_device)(q, k, v, dy)
    assert_array_equal(y, np.full(shapes[0], 6400))
    assert_array_equal(dv, np.full(shapes[2], 16 * 2**-15 / 2048))


@pytest.mark.parametrize(("precision", "least", "most"), [("tf32", 2**-14, 2**-10), ("bf16", 2**-11, 2**-7)])
def test_precision_rounds_the_operands(compiled_device, has_tensor_cores, precision, least, most):
    if not has_tensor_cores:
        pytest.skip("only tensor cores round them")
    shapes = (20, 16), (2050, 16), (2050, 16)
    arguments = normal("f32", *shapes)
    graph = graph_of(
        "return attention(q, k, v)", ["f32"] * 3, shapes, device=compiled_device, precision=precision
    )
    assert least < error_of(graph(*arguments), attention(*arguments)) < most


@pytest.mark.parametrize(
    ("q", "kv", "y", "is_rounded"),
    [
        ("f16", "f16", "softmax(q @ k.mT / 8) @ v", True),
        ("bf16", "bf16", "cast(softmax(cast(q @ k.mT / 8, f32)), bf16) @ v", True),
        ("bf16", "bf16", "einsum('hqk,hkd->hqd', softmax(einsum('hqd,hkd->hqk', q, k)), v)", True),
        ("bf16", "bf16", "softmax(matmul(q, k.mT, dtype=f32)) @ v", False),
        ("f32", "bf16", "attention(q, k, v)", False),
        ("f32", "f32", "attention(q, k, v)", False),
    ],
)
def test_each_spelling_stores_no_scores_and_no_copy_of_its_keys(q, kv, y, is_rounded):
    """The weights are rounded only where the program rounds them."""
    shapes, dtypes = [(2, 64, 64), (2, 1 << 16, 64), (2, 1 << 16, 64)], [q, kv, kv]
    arguments = [np.broadcast_to(KINDS[dtype](0), shape) for dtype, shape in zip(dtypes, shapes)]
    graph = graph_of(f"y = {y}; return grad(sum(y * y), q)", dtypes, shapes, device="emulator")
    report = graph.explain(*arguments).to_dict()
    assert report["arena_bytes"] < arguments[1].size * 2 and uses_tensor_cores(report) == is_rounded


@pytest.mark.parametrize(
    ("weights", "is_rounded"),
    [("dropout(p, 0.1)", True), ("p * k[:, 0]", True), ("p * 1e5", False), ("p * k[:, 0] * 2", False),
     ("p / k[:, 0]", False)],
)  # fmt: skip
def test_weights_are_rounded_to_f16_only_if_they_fit_it_unnormalised(weights, is_rounded):
    """A row's largest exponential is 1, where the program's largest weight may be 1 / 2048."""
    shapes = (16, 8), (2048, 8), (2048, 8)
    body = f"p = softmax(matmul(q, k.T, dtype=f32)); return cast({weights}, f16) @ v"
    report = graph_of(body, ["f16"] * 3, shapes, device="emulator").explain(*normal("f16", *shapes)).to_dict()
    assert "attention" in [each["kind"] for each in report["kernels"]]
    assert uses_tensor_cores(report) == is_rounded


def test_one_query_reads_a_half_cache_where_it_lies():
    shapes = (4, 1, 16), (2, 2, 5000, 16), (2, 2, 5000, 16)
    arguments = [*normal("f32", shapes[0]), *normal("bf16", *shapes[1:])]
    graph = graph_of("return attention(q, k[1], v[1])", ["f32", "bf16", "bf16"], shapes, device="cpu")
    q, k, v = (each.astype("f") for each in arguments)
    assert_allclose(graph(*arguments), attention(q, k[1], v[1]), atol=1e-6)
    assert graph.explain(*arguments).to_dict()["arena_bytes"] < 50_000


@pytest.mark.parametrize(
    ("queries", "width", "options"), [(8, 64, {}), (64, 20, {}), (64, 64, {"disable": ["use-tensor-cores"]})]
)
def test_the_plain_schedule_takes_what_tensor_cores_do_not(queries, width, options):
    shapes = (queries, width), (2048, width), (2048, width)
    graph = graph_of("return attention(q, k, v)", ["bf16"] * 3, shapes, device="emulator", **options)
    source = graph.emit("cuda", *normal("bf16", *shapes))
    assert "mlg_multiply_tiles<f32" in source and "mma." not in source
    assert not re.search(r"__launch_bounds__\(\d+, ", source)  # which would cost it a block's occupancy
