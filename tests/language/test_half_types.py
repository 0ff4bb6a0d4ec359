"""Halves in the language: how they mix, library calls that round once, and gradients that do not stall."""

import re

import ml_dtypes
import numpy as np
import pytest
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from snippets import each_of, plain, refused, run
from xdsl.context import Context
from xdsl.parser import Parser

import mlgraph
from mlgraph.dialects.attributes import Elements

KINDS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}
in_both = pytest.mark.parametrize("half", KINDS)

# `jax.numpy.promote_types` with 64 bits enabled.
OTHERS = "bool u8 i8 u16 i16 u32 i32 u64 i64 f16 bf16 f32 f64 c64 c128"
JAX = {"f16": "f16 " * 10 + "f32 f32 f64 c64 c128", "bf16": "bf16 " * 9 + "f32 bf16 f32 f64 c64 c128"}


def loaded(text, half, device="reference", **options):
    return mlgraph.loads(text.replace("HALF", half), device=device, **options)


def evaluated(expression, half):
    return loaded(f"graph f() {{ return {expression} }}", half).f()


def assert_rounded(actual, exact, half):
    """To the nearest half, or for a near tie the other."""
    assert actual.dtype == KINDS[half]
    limits = ml_dtypes.finfo(KINDS[half])
    assert_allclose(
        actual.astype("d"), exact, 0.51 * float(limits.eps), float(limits.smallest_subnormal) + 1e-7
    )


@in_both
@pytest.mark.filterwarnings("ignore:.*f32 is widened")
def test_pairs_promote_as_in_jax(half):
    products = ", ".join(f"(ones(1, {other}) * ones(1, HALF)).dtype" for other in OTHERS.split())
    assert list(evaluated(f"[{products}]", half)) == JAX[half].split()


@in_both
def test_numbers_take_the_type_of_a_half_and_a_branch_promotes_it(half):
    text = """graph f(x: HALF[2], n: i64) {
        total, clock = 0, 0.0
        for i in range(n) { total += x * i; clock += 0.001 }
        either, mixed = x if n > 1 else 0.5, x if n > 1 else ones(2)
        return total, clock * x, where(x > 1, 0.1, 0.2) * x, either, mixed, x + 1j
    }"""
    results = loaded(text, half).f(np.array([1, 2], KINDS[half]), 3)
    assert [each.dtype for each in results] == [KINDS[half]] * 4 + [np.float32, np.complex64]
    near = [np.array(each).astype(KINDS[half]).astype("d") * [1, 2] for each in (0.003, [0.2, 0.1])]
    assert_array_equal([x.astype("D") for x in results], [[3, 6], *near, [1, 2], [1, 2], [1 + 1j, 2 + 1j]])


@pytest.mark.parametrize(("half", "where"), [("f16", "reference"), ("bf16", "reference"), ("f16", "cpu")])
def test_a_library_function_rounds_once(half, where):
    """Their counts, sums or squares are beyond f16, and every step in bf16 would show."""
    text = """import "mlgraph/distributions.mlg" as dist
    graph f(x: HALF[N]) {
        wide = 300 * x[:64]
        values = [mean(x), std(wide), norm(wide), logsumexp(x), layer_norm(wide), vmap(gelu)(x[:64])]
        values += [dist.poisson(array(200, HALF), 190), grad(1024 * mean(x), x)[0]]
        return values + [grad(max(0 * x + x[0]), x)[0]]
    }"""
    x = np.random.default_rng(0).uniform(0.5, 2, 100_000).astype(KINDS[half])
    wide, exact = (KINDS[half](300) * x[:64]).astype("d"), x.astype("d")
    first = exact[:64]
    gelu = first * scipy.special.expit(2 * np.sqrt(2 / np.pi) * (first + 0.044715 * first**3))
    expected = [exact.mean(), wide.std(), np.linalg.norm(wide), scipy.special.logsumexp(exact)]
    expected += [scipy.stats.zscore(wide), gelu, scipy.stats.poisson.logpmf(200, 190), 1024 / len(x)]
    *results, shared = loaded(text, half, where).f(x)
    for actual, right in zip(results, expected, strict=True):
        assert_rounded(actual, right, half)
    assert float(shared) == pytest.approx(1, abs=0.01)


@in_both
def test_a_named_type_or_a_wider_argument_is_kept(half):
    calls = "mean(x, dtype=f32), zeros_like(x, f32), rms_norm(x, weight=ones(4)), fft(x), softmax(x)"
    text = f"graph f(x: HALF[4]) {{ return [each.dtype for each in [{calls}]] }}"
    assert list(loaded(text, half).f([1, 2, 3, 4])) == ["f32", "f32", "f32", "c64", half]


@in_both
def test_a_default_of_f64_does_not_widen_a_function_of_halves(half):
    text = """default f64
    graph f(x: HALF[2]) { return interp(x, [0, 3], [0, 1]), random_gamma(x), random_beta(x, 2) }"""
    line, *draws = loaded(text, half).f([1, 2])
    assert_rounded(line, [1 / 3, 2 / 3], half)
    assert [each.dtype for each in draws] == [KINDS[half]] * 2


def test_what_only_moves_or_multiplies_halves_widens_nothing():
    calls = (
        "stack([x, x]), roll(x, 1), pad(x, 1), tril(x), take(x, [1]), relu(x), dot(x, x), max_pool1d(x, 2)"
    )
    text = f"graph f(x: bf16[4, 4]) {{ return {calls}, conv1d(x, x[None]), clip(x, 0, 1) }}"
    assert "f32" not in mlgraph.loads(text).f.emit("tensor")


@in_both
def test_draws_are_those_of_f32_and_a_uniform_one_stays_below_1(half):
    def draws(dtype):
        names = ("uniform", "normal", "exponential")
        return evaluated(", ".join(f"random_{name}([20000], {dtype})" for name in names), half)

    (uniform, *others), (exact, *right) = draws(half), draws("f32")
    assert uniform.dtype == KINDS[half]
    assert (uniform.astype("f") <= exact).all()
    assert (exact < np.nextafter(uniform, KINDS[half](2)).astype("f")).all()
    assert_array_equal(others, np.array(right).astype(KINDS[half]), strict=True)


@in_both
def test_a_rounded_point_is_still_on_the_simplex(half):
    text = 'import "mlgraph/distributions.mlg" as dist\n'
    text += "graph f() { return dist.dirichlet(array([0.1, 0.2, 0.7], HALF), [1, 1, 1]) }"
    assert_rounded(loaded(text, half).f(), np.log(2), half)


@in_both
def test_logarithms_are_stable_through_the_roundings(half):
    text = """graph chances(z) { return softmax(z) }
    graph miss(p) { return log(1 - p) }
    graph f(z: HALF[3]) {
        loss = -log(chances(z)[0])
        others = [log(mean(exp(z))), miss(sigmoid(z))[1], log(1 + exp(z))[1], log(cast(softmax(z), f32))]
        return [loss, grad(loss, z)] + others
    }"""
    z = np.array([0.0, 200, 199])
    logs = scipy.special.log_softmax(z)
    *results, wide = loaded(text, half).f(z)
    expected = [-logs[0], np.exp(logs) - [1, 0, 0], scipy.special.logsumexp(z) - np.log(3), -200, 200]
    for actual, right in zip(results, expected, strict=True):
        assert_rounded(actual, right, half)
    assert_allclose(wide, logs, 1e-6)


def test_the_terms_of_a_gradient_are_summed_in_f32(device):
    """In bf16, 256 + 1 is 256."""
    text = """graph term(w, x) { return sum(cast(w * x, f32)) }
    graph f(w: bf16[8], x: bf16[8], at: i64[N]) {
        looped, picked, called = 0.0, 0.0, 0.0
        for i in range(N) {
            if at[i] == 0 { looped += term(w, x) }
            picked += cast(w[at[i]], f32) + sum(cast(w[at[i:i + 1]], f32))
        }
        unroll for size in [1, 1, 1, 1, 256] { called += term(w, size * x) }
        return [grad(each, w)[0] for each in [looped, picked, called]]
    }"""
    f = mlgraph.loads(text, device, disable=["mlg-inline"]).f
    assert plain(f(np.ones(8), np.ones(8), np.zeros(300, int))) == [300, 600, 260]


def test_tapes_and_the_gradients_of_layers_stay_half():
    text = """graph f(x: bf16[64, 32], w: bf16[9, 32, 32]) {
        h = x
        for i in range(9) { h = gelu(layer_norm(h @ w[i])) }
        return grad(sum(h * x), w)
    }"""
    stacks = set(re.findall(r"\w+\[9, \d+, 32\]", mlgraph.loads(text).f.emit("optimized")))
    assert stacks == {"bf16[9, 64, 32]", "bf16[9, 32, 32]"}


@pytest.mark.parametrize("layer", ["gelu(layer_norm(x @ v) @ v)", "silu(rms_norm(x @ v) @ v)"])
def test_a_backward_pass_stores_no_activation_in_f32(layer):
    text = f"graph f(x: bf16[512, 256], v: bf16[256, 256]) {{ return grad(sum(square({layer} @ v)), v) }}"
    kernels = re.findall(r"mlg_kernel\.fused.*", mlgraph.loads(text, "cpu").f.emit("fused"))
    stored = {each for line in kernels for each in re.findall(r"(\w+)\[512, 256\] on", line)}
    assert stored == {"bf16"}


def test_the_slopes_of_a_product_do_not_overflow_on_the_way():
    text = "graph f(x: f16[4]) { return grad(prod(x), x), grad(cumprod(x)[-1], x), jvp(prod(x), x, x) }"
    x = np.array([512, 2.0**-10, 512, 2.0**-9])
    for order in (x, x[[0, 2, 1, 3]]):
        assert plain(loaded(text, "f16").f(order)) == [list(0.5 / order)] * 2 + [2]


@pytest.mark.parametrize("where", ["reference", "cpu"])
def test_the_gradient_of_sparse_values_rounds_no_term(where):
    text = """graph f(values: f16[1], dense: f16[1, 3], u: f16[1, 3]) {
        return vjp(sparse([[0, 0]], values, [1, 1]) @ dense, values, u)
    }"""
    assert_rounded(loaded(text, "f16", where).f([1], [[300, 300, 1]], [[300, -300, 2]]), [2], "f16")


def test_a_relu_takes_its_mask_from_its_result():
    text = """graph f(x: bf16[64, 64], v: bf16[64, 64], w: bf16[64, 64]) {
        return grad(sum(square(relu(x @ v) @ w)), [v, w])
    }"""
    assert "mask-from-result" in {
        each["name"] for each in mlgraph.loads(text).f.explain().to_dict()["rewrites"]
    }


@in_both
def test_every_half_survives_the_text_of_the_ir(half):
    every = Elements.of(np.arange(65536, dtype=np.uint16).view(KINDS[half]), half)
    assert len(set(every.array.view(np.uint16))) == 65536 - {"f16": 2046, "bf16": 254}[half] + 1  # one NaN
    assert Elements.parse_short(Parser(Context(), every.short())) == every.data


@in_both
def test_a_string_that_names_a_half_is_still_a_string(half):
    text = """const MODE = "plain"
    graph named(s) { return s + "!" }
    graph f(s) { return s == "HALF", MODE != "HALF", s in ["a", "HALF"], named(s), s[-2:], len(MODE), s }
    graph g(s) { return s == HALF, zeros(1, s).dtype, ones(1, MODE).dtype == MODE }"""
    model = loaded(text, half, consts={"MODE": half})
    assert plain(model.f(half)) == [True, False, True, f"{half}!", "16", len(half), half]
    assert plain(model.g(half)) == [True, half, True]


def test_a_program_may_keep_its_own_use_of_the_names():
    snippet = """const f16 = f32
    graph bf16(v: f16[3]) { return v + 0.0001 }
    kernel twice(f16: f32[3]) -> (bf16: f32[3]) { c "for (int i = 0; i < 3; i++) bf16[i] = 2 * f16[i];" }
    § return bf16(x), twice(x)"""
    assert_array_equal(run(snippet), np.float32([[1.0001, 2.0001, 3.0001], [2, 4, 6]]))


KERNEL = 'kernel twice(x: {0}[3]{2}) -> (y: {1}[3]) {{ c "for (int i = 0; i < 3; i++) y[i] = 2 * x[i];" }}§'


def test_a_kernel_of_f32_takes_halves():
    assert plain(run(KERNEL.format("f32", "f32", "") + "return twice(cast(x, bf16))")) == [2, 4, 6]


@each_of(
    {
        KERNEL.format("bf16", "f32", "") + "return twice(x)": "cannot use bf16 ... declare f32 ... bitcast",
        KERNEL.format("f32", "f16", "") + "return twice(x)": "cannot use f16",
        KERNEL.format("f32", "f32", ", T") + "return twice(x, f16)": "cannot use f16",
        "return cast(x * 1j, bf16)": "does not convert to bf16",
    }
)
def test_refusals(snippet, expected):
    refused(snippet, expected)
