"""Attention that never stores its scores: its values, what it plans, and when it is taken."""

import re

import numpy as np
import pytest
import scipy.special
from families.attention import attention
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph

SCORES = "q @ swapaxes(k, -1, -2) / 4"
CAUSAL = f"softmax(where(tril(ones([q.shape[-2], k.shape[-2]], bool)), {SCORES}, -inf)) @ v"


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def blank(*shapes):
    return [np.broadcast_to(np.float32(0), shape) for shape in shapes]


def kinds(report):
    return [each["kind"] for each in report["kernels"]]


def test_values_and_gradients_are_pytorchs(compiled_device):
    """No size is a multiple of a block. Some rows see nothing, and the bias is learned."""
    torch = pytest.importorskip("torch")
    arguments = normal((4, 330, 12), (2, 410, 12), (2, 410, 20), (330, 410))
    arguments[3][5:9] = -np.inf
    text = """graph f(q, k, v, bias) {
        y = attention(q, k, v, bias, causal=True)
        return [y] + grad(sum(y * y) / 2, [q, k, v, bias])
    }"""
    graph = mlgraph.loads(text, device=compiled_device).f
    q, k, v, bias = tensors = [torch.from_numpy(each).requires_grad_() for each in arguments]
    mask = bias.masked_fill(~torch.ones_like(bias, dtype=bool).tril(), -np.inf)
    y = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    for got, wanted in zip(graph(*arguments), (y, *torch.autograd.grad(y, tensors, y)), strict=True):
        assert_allclose(got, wanted.detach(), atol=2e-5)
    assert "attention" in kinds(graph.explain(*arguments).to_dict())


def test_a_bias_by_distance_is_learned_without_a_tensor_as_large_as_the_scores(compiled_device):
    torch = pytest.importorskip("torch")
    arguments = normal((2, 450, 4), (2, 590, 4), (2, 590, 4), (20, 2))
    text = f"""graph f(q, k, v, table) {{
        back = arange(q.shape[1])[:, None] + 140 - arange(k.shape[1])
        bias = transpose(table[cast(sqrt(abs(back) + 0.5) % 20, i64)], [2, 0, 1])
        y = softmax(where(back >= 0, {SCORES} + bias, -inf)) @ v
        return y, grad(sum(y * y) / 2, table)
    }}"""
    graph = mlgraph.loads(text, device=compiled_device).f
    q, k, v, table = (torch.from_numpy(each).double().requires_grad_() for each in arguments)
    back = torch.arange(450)[:, None] + 140 - torch.arange(590)
    bias = table[(back.abs() + 0.5).sqrt().long() % 20].permute(2, 0, 1).masked_fill(back < 0, -np.inf)
    y = (q @ k.mT / 4 + bias).softmax(-1) @ v
    for got, wanted in zip(graph(*arguments), (y, *torch.autograd.grad(y, table, y)), strict=True):
        assert_allclose(got, wanted.detach(), atol=2e-5)
    assert graph.explain(*blank(*[(2, 32768, 4)] * 3, (20, 2))).to_dict()["arena_bytes"] < 32768**2 // 4


def test_a_layer_that_stays_a_call_makes_its_mask_and_its_bias_again():
    text = f"""graph inner(q, k, v, bias) {{ return softmax({SCORES} + bias) @ v }}
    graph outer(q, k, v, bias) {{ return q + recompute(inner)(q, k, v, bias) }}
    graph f(q, k, v, table) {{
        back = arange(len(q))[:, None] - arange(len(k))
        bias = where(back >= 0, table[minimum(abs(back), 8)], -inf)
        y = q
        for keys in [k, -k] {{ y = recompute(outer)(y, keys, v, bias) }}
        return [y] + grad(sum(y * y), [q, table])
    }}"""
    graph, arguments = mlgraph.loads(text, device="cpu").f, normal((512, 4), (1024, 4), (1024, 4), (9,))
    for got, wanted in zip(graph(*arguments), mlgraph.loads(text, device="reference").f(*arguments)):
        assert_allclose(got, wanted, atol=1e-5 * np.abs(wanted).max())
    assert graph.explain(*arguments).to_dict()["arena_bytes"] < 512 * 1024


def test_one_query_is_split_over_a_cache_and_reads_only_its_filled_part(compiled_device):
    q, cache = normal((4, 1, 16), (3, 2, 2, 5000, 16))
    expected = attention(q, *cache[1, :, :, :1200])
    cache[1, 1, :, 1400:] = np.nan
    text = """graph f(q, cache, layer, filled) {
        return attention(q, cache[layer, 0], cache[layer, 1], arange(5000) < filled)
    }"""
    graph = mlgraph.loads(text, device=compiled_device).f
    assert_allclose(graph(q, cache, np.int64(1), np.int64(1200)), expected, atol=1e-6)
    fused = graph.emit("fused", q, cache, np.int64(1), np.int64(1200))
    assert int(re.search(r'symbol = "attention".*? : f32\[(\d+), 2, 2, 16\]', fused)[1]) >= 8
    assert graph.explain(q, cache, np.int64(1), np.int64(1200)).to_dict()["arena_bytes"] < 50_000


def test_each_spelling_keeps_its_own_answer_for_a_row_that_sees_nothing():
    q, k, v = normal((600, 8), (1024, 8), (1024, 8))
    seen = np.arange(1024) < np.arange(600)[:, None]
    text = """graph f(q, k, v, seen) {
        scores = lambda n: n * q @ k.T
        renormalised = lambda p: p / sum(p, -1, keepdims=True)
        return (
            softmax(where(seen, scores(1), -inf)) @ v,
            softmax(where(seen, scores(2), -1e9)) @ v,
            where(seen, softmax(where(seen, scores(3), -inf)), 0) @ v,
            where(arange(1024) >= 0, renormalised(where(seen, softmax(scores(4)), 0)), 0) @ v,
        )
    }"""
    graph = mlgraph.loads(text, device="cpu").f
    for n, (got, first) in enumerate(zip(graph(q, k, v, seen), (np.nan, v.mean(0), 0, np.nan)), 1):
        assert_allclose(got[0], first, atol=1e-6)
        assert_allclose(got[1:], attention(q, k, v, seen, scale=n)[1:], atol=3e-5)
    assert "product" not in kinds(graph.explain(q, k, v, seen).to_dict())


def test_batches_may_share_their_queries_and_mask_keys_after_the_exponential():
    q, k, v = normal((2, 3, 8), (3, 2, 2048, 8), (3, 2, 2048, 4))
    seen = np.arange(2048) % 3 > 0
    text = f"""graph f(q, k, v, seen) {{
        weights = exp({SCORES}) * seen
        return weights / sum(weights, -1, keepdims=True) @ v
    }}"""
    graph = mlgraph.loads(text, device="cpu").f
    assert_allclose(graph(q, k, v, seen), attention(q, k, v, seen, scale=0.25), atol=1e-6)
    assert "attention" in kinds(graph.explain(q, k, v, seen).to_dict())


def test_the_keys_may_be_a_grid_while_their_bias_is_added():
    q, k, v, rows, columns = normal((512, 8), (1024, 8), (1024, 8), (512, 32, 1), (512, 1, 32))
    text = """graph f(q, k, v, rows, columns) {
        return softmax(reshape(reshape(q @ k.T, [-1, 32, 32]) + rows + columns, [-1, 1024])) @ v
    }"""
    graph, bias = mlgraph.loads(text, device="cpu").f, (rows + columns).reshape(512, 1024)
    assert_allclose(graph(q, k, v, rows, columns), attention(q, k, v, bias, scale=1), atol=1e-5)
    assert "attention" in kinds(graph.explain(q, k, v, rows, columns).to_dict())


def test_a_finite_mask_skips_blocks_unless_a_score_may_overcome_it():
    q, k, v = normal((512, 8), (1024, 8), (1024, 8))
    mask = np.where(np.arange(1024) < 500, 0, -1e4).astype("f")
    graph = mlgraph.loads("graph f(q, k, v, mask) { return softmax(q @ k.T + mask) @ v }", device="cpu").f
    unread = np.where(np.arange(1024)[:, None] < 640, v, np.nan)
    assert_allclose(graph(q, k, unread, mask), attention(q, k, v, mask, scale=1), atol=1e-5)
    q[7], k[900] = 100, 100
    assert_allclose(graph(q, k, v, mask)[7], v[900])


def test_dropout_draws_what_the_stored_form_does_whatever_the_threads():
    arguments = normal((2, 512, 8), (2, 512, 8), (2, 512, 8))
    text = f"""graph f(q, k, v) {{
        y = dropout(softmax({SCORES}), 0.5) @ v
        return [y] + grad(sum(y * y), [q, k, v])
    }}"""
    one, three = (mlgraph.loads(text, device="cpu", threads=count).f for count in (1, 3))
    stored = mlgraph.loads(text, device="reference").f(*arguments)
    for first, second, wanted in zip(one(*arguments), three(*arguments), stored):
        assert_array_equal(first, second)
        assert_allclose(first, wanted, atol=1e-5)
    assert one.explain(*arguments).to_dict()["arena_bytes"] < 512 * 512 * 4


def test_second_derivatives_and_tangents_are_those_of_the_stored_form():
    arguments = normal((2, 8), (4096, 8), (4096, 8))
    text = f"""graph f(q, k, v) {{
        y = softmax({SCORES}) @ v
        return jvp(y, q, cos(q)), grad(sum(grad(sum(y * y), q) ** 2), k)
    }}"""
    graph = mlgraph.loads(text, device="cpu").f
    for got, wanted in zip(graph(*arguments), mlgraph.loads(text, device="reference").f(*arguments)):
        assert_allclose(got, wanted, atol=1e-4 * np.abs(wanted).max())
    assert "fuse-attention" in [each["name"] for each in graph.explain(*arguments).to_dict()["rewrites"]]


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_memory_is_linear_in_the_tokens(target):
    text = f"graph f(q, k, v) {{ return grad(sum(({CAUSAL}) ** 2), [q, k, v]) }}"
    q, k, v = blank(*[(12, 16384, 64)] * 3)
    report = mlgraph.loads(text, device=target).f.explain(q, k, v).to_dict()
    assert report["arena_bytes"] < 5 * q.size * 4


def test_the_widest_head_keeps_little_on_the_stack():
    graph = mlgraph.loads("graph f(q, k) { return grad(sum(softmax(q @ k.T) @ k), [q, k]) }", device="cpu").f
    x = np.broadcast_to(0.0, (16384, 1024))
    kernels = graph.emit("c", x, x).split("static inline void attention")[1:]
    sizes = [sum(map(int, re.findall(r"MLG_ALIGNED f64 \w+\[(\d+)\]", each))) for each in kernels]
    assert len(sizes) == 2 and 0 < 8 * max(sizes) < 1.25 * 2**20


@pytest.mark.parametrize(
    ("body", "tokens", "why"),
    [
        ("return softmax(s) @ v", 128, "cost little to store"),
        ("p = softmax(s); return p @ v, p", 1024, "are a result too"),
        ("p = softmax(s); return p @ v, p[0]", 1024, "'slice' needs"),
        ("return (softmax(s) - 0.01) @ v", 1024, "'subtract' needs"),
        ("return softmax(s, 0) @ v", 1024, "do not run along one axis"),
        ("p = softmax(s); return grad(sum(p @ v), p)", 1024, "a derivative is taken by"),
        ("e = exp(s - max(s, axis=1)[:, None]); return grad(sum(e @ v / (1 + sum(e, 1))[:, None]), q)", 1024,
         "does not cancel"),
    ],
)  # fmt: skip
def test_explain_says_why_scores_are_stored(body, tokens, why):
    graph = mlgraph.loads(f"graph f(q, k, v) {{ s = q @ k.T; {body} }}", device="cpu").f
    report = graph.explain(*blank(*[(tokens, 8)] * 3)).to_dict()
    (reason,) = (each["why"] for each in report["unfused"] if each["what"] == "attention")
    assert why in reason and "attention" not in kinds(report)


def test_explain_names_a_bias_that_is_stored():
    graph = mlgraph.loads(
        "graph f(q, k, v) { return softmax(q @ k.T + cumsum(v @ v.T, 0)) @ v }", device="cpu"
    ).f
    assert "'cumsum' makes f32[1024, 1024], which is stored" in str(graph.explain(*blank(*[(1024, 8)] * 3)))


@pytest.mark.parametrize("name", ["fuse-attention", "tile-attention"])
def test_it_can_be_disabled(name):
    q, k, v = normal((512, 8), (1024, 8), (1024, 8))
    graph = mlgraph.loads("graph f(q, k, v) { return softmax(q @ k.T) @ v }", device="cpu", disable=[name]).f
    assert_allclose(graph(q, k, v), scipy.special.softmax(q @ k.T, -1) @ v, atol=1e-5)
    assert "attention" not in kinds(graph.explain(q, k, v).to_dict())


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 2, 4), (2, 5, 4), (2, 5, 4)], "cannot share 2 heads"),
        ([(2, 4), (5, 3), (5, 4)], "must have one width"),
        ([(2, 4), (5, 4), (6, 4)], "as many values"),
        ([(4,), (5, 4), (5, 4)], "need axes for tokens and width"),
    ],
)
def test_operands_that_do_not_fit_are_refused(shapes, message):
    with pytest.raises(mlgraph.CompileError, match=message):
        mlgraph.loads("graph f(q, k, v) { return attention(q, k, v) }", device="reference").f(*blank(*shapes))


def test_no_keys_give_zeros():
    graph = mlgraph.loads("graph f(q, k, v) { return attention(q, k, v) }", device="reference").f
    assert_array_equal(graph(*normal((2, 4), (0, 4), (0, 3))), np.zeros((2, 3)))
