"""Complex numbers: values against NumPy, derivatives against finite differences, types and refusals."""

import re

import numpy as np
import pytest
import scipy.special
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from snippets import check_all, each_of, refused, run

import mlgraph
from mlgraph.dialects.tensor.ops import COMPLEX_FUNCTIONS
from mlgraph.transforms.complex.functions import FORMULAS

NUMPY = vars(np) | {"c64": np.complex64, "c128": np.complex128, "logsumexp": scipy.special.logsumexp}
NUMPY |= {"cast": lambda x, dtype: x.astype(dtype), "complex": lambda re, im: re + 1j * im}
OPERATORS = {"add", "subtract", "multiply", "divide", "power", "negative", "equal", "not_equal", "where"}
FUNCTIONS = [f"{name}(z)" for name in sorted(COMPLEX_FUNCTIONS - OPERATORS)]
POWERS = ["z ** 3", "z ** -2", "z ** 0.5", "z ** 1.5", "z ** w", "2 ** z", "z ** x"]
SMOOTH = [
    *(each for each in FUNCTIONS if each != "round(z)"), *POWERS,
    "z * w", "z / w", "z / x", "x / z", "x * z - w", "1j * x + conj(z)", "angle(z)", "exp(1j * x)",
    "abs(z) ** 2", "complex(x, z.real) * imag(w)", "where(x > 0, z, 2j)", "cast(x, z.dtype) * -z",
]  # fmt: skip
WHOLE = [
    "sum(z, 0)", "prod(z)", "prod(z, 1)", "mean(z, 1)", "var(z, 0)", "std(z)", "cumsum(z, 1)",
    "cumprod(z, 0)", "z @ w.T", "x.T @ w", "z[0] @ x.T", "einsum('ij,ij,kj->k', z, w, x)",
    "outer(z[0], w[1])", "z[1:, ::-2]", "(z * w)[[2, 0, 2]]", "roll(z, 1, 1)", "tril(z + w)",
    "stack([z, z * x, x], 1)", "pad(z, 1, constant_values=1 - 2j)", "linspace(z[0], 1j, 4)",
    "logsumexp(z, 1)",
]  # fmt: skip
STEPS = ["z == w", "z != z[0]", "round(3 * z, 1)", "any(z[0] * 0)", "isfinite(z / 0)", "cast(z, c128) == z"]
CORNERS = ["prod(z[:0], 0)", "cumprod(z[:1], 0)", "z[:, :0] @ w[:0]", "z[:0] * 1j", "z ** 0", "z[0, 0] * 2"]


def normal(rng, shape, dtype=np.complex128):
    return (rng.normal(size=shape) + 1j * rng.normal(size=shape)).astype(dtype)


def operands(dtype, seed=0):
    rng = np.random.default_rng(seed)
    z, w, other = (normal(rng, (3, 5), dtype) for _ in range(3))
    return {"z": z, "w": w, "x": other.real.copy()}


def in_numpy(expression, **values):
    with np.errstate(all="ignore"):
        return np.asarray(eval(expression, NUMPY, values))


def test_each_function_that_takes_complex_numbers_has_a_formula():
    assert {*FORMULAS, "where"} == COMPLEX_FUNCTIONS


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_values(loads, device, dtype):
    """A device that compiles takes half of the expressions in each type."""
    expressions = SMOOTH + WHOLE + STEPS + CORNERS
    if device != "reference":
        expressions = expressions[(device == "cpu") ^ (dtype is np.complex64) :: 2]
    given = operands(dtype)
    results = loads(f"graph f(z, w, x) {{ return {', '.join(expressions)} }}").f(**given)
    for expression, actual in zip(expressions, results, strict=True):
        right, error = in_numpy(expression, **given), 16 * np.finfo(dtype).eps
        assert_allclose(actual, right, error, error, err_msg=expression, strict=True)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_functions_are_accurate_at_any_size_and_on_both_sides_of_their_cuts(dtype):
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    sizes = np.array([limits.tiny**0.75, 1e-5, 0.01, 1, 20, float(limits.max) ** 0.75])
    on_axes = [complex(a, b) for a in (-4, -0.5, 0.5, 4) for b in (0.0, -0.0)]
    near_one = np.exp(1j * np.array([1e-4, -0.01]))
    points = [*(normal(rng, (20, 1)) * sizes).flat, *on_axes, *(complex(z.imag, z.real) for z in on_axes)]
    z = np.array([*points, *near_one, 1 + 1e-4j, -1.001, 0.999j], dtype)
    # exp2 rounds its angle, so like a power it is only as accurate as its condition allows.
    expressions = [
        *(each for each in FUNCTIONS if each != "exp2(z)"),
        "(z + z) / conj(z)",
        "1 / z",
        "angle(z)",
    ]
    results = mlgraph.loads(f"graph f(z) {{ return {', '.join(expressions)} }}", "reference").f(z)
    for expression, actual in zip(expressions, results, strict=True):
        right = in_numpy(expression, z=z.astype(np.clongdouble))
        if expression == "log1p(z)":  # NumPy's rounds 1 + z
            right = scipy.special.log1p(z.astype(complex))
        fits = abs(right) < limits.max / 4
        assert fits.sum() > 100
        assert_allclose(actual[fits], right[fits], 6 * limits.eps, 4 * limits.tiny, err_msg=expression)


def test_zeros_infinities_and_nan(loads):
    z = np.array([0, inf, -inf, complex(1, inf), complex(nan, -inf), complex(1, nan)], np.complex64)
    text = """graph f(z) {
        return abs(z), isinf(z), isnan(z), isfinite(z), z == z, sqrt(z[:4]), log(z[:4]), exp(z[:3]), \
            sign(z[0]), (1 - 2j) / z[:3], z[0] ** array([0, 1, 2.5], f32), tanh(z[:3]), angle(-z[:2])
    }"""
    expressions = re.search(r"return (.*)", text)[1]
    with np.errstate(all="ignore"):
        right = eval(expressions, NUMPY, {"z": z, "f32": np.float32})
    for actual, each in zip(loads(text).f(z), right, strict=True):
        for part in (np.real, np.imag):
            assert_allclose(part(actual), part(each), 1e-6, strict=True)


def test_derivatives_to_second_order_in_both_modes():
    """Some points lie on the axes and the diagonal, where a formula changes sides."""
    expressions, step = [each.replace("arccosh(z)", "arccosh(z + 1)") for each in SMOOTH + WHOLE], 1e-6
    case = """results += [case(lambda z, w, x: {}, z, w, x, v)]\n"""
    text = """graph case(f, z, w, x, v) {
        y = f(z, w, x)
        loss = sum(real(y * (y + 1 - 2j)))
        first = grad(loss, [z, w, x], allow_unused=True)
        along = sum(stack([sum(real(conj(a) * b)) for a, b in zip(first, v)]))
        return first, grad(along, [z, w, x], True), jvp(y, [z, w, x], v, True)
    }\n"""
    text += f"graph f(z, w, x, v) {{ results = []\n{''.join(map(case.format, expressions))}return results }}"
    model, given, v = mlgraph.loads(text, "reference"), operands(complex), list(operands(complex, 1).values())
    given["z"][0, :2], given["w"][0] = [0.7 + 0.7j, 0.5j], [2, -2j, 1 + 1j, -1, 1j]
    given["z"][1, 0] = 0.6  # which is on the cut of arccosh alone
    points = [{name: x + t * each for (name, x), each in zip(given.items(), v)} for t in (0, step, -step)]
    here, ahead, behind = (model.f(**each, v=v) for each in points)
    for n, expression in enumerate(expressions):
        first, second, tangent = here[n]
        high, low = (in_numpy(expression, **each) for each in points[1:])
        assert_allclose(tangent, (high - low) / (2 * step), 1e-6, 1e-7, err_msg=expression, strict=True)
        slope = (high * (high + 1 - 2j) - low * (low + 1 - 2j)).real.sum() / (2 * step)
        assert_allclose(sum(np.vdot(*pair).real for pair in zip(first, v)), slope, 1e-6, err_msg=expression)
        for actual, high, low in zip(second, ahead[n][0], behind[n][0], strict=True):
            assert_allclose(actual, (high - low) / (2 * step), 1e-5, 1e-5, err_msg=expression, strict=True)


def test_control_flow_and_transformations(device):
    check_all(
        {
            "z = complex(x, 1); return grad(sum(abs(z) ** 2), z)": [2 + 2j, 4 + 2j, 6 + 2j],
            "z = x * 0j; return grad(sum(abs(z) + angle(z) + real(z ** (x - 1))), z)": [0, 1, 0],
            "z = x[0] * 1e-25j; return grad(angle(z), z) * 1e-25, (z * 1e30) ** -20": [-1, 0],
            "r = x * 0; return hessian(sum(abs(r * 1j) ** 2), r)[0]": [2, 0, 0],
            "z = x + 1j; return vjp(z * z, z, [1j, 0, 0]), jvp(conj(z), z, [1j, 0, 0])": [
                [2 + 2j, 0, 0],
                [-1j, 0, 0],
            ],
            "return jacobian(x[:2] * (x[2] + 1j), x)": [[3 + 1j, 0, 1], [0, 3 + 1j, 2]],
            "z = x[:2] + 0j; return jacobian(imag(z * z[0]), z)": [[2j, 0], [2j, 1j]],
            "z = 0; for k in range(3) { z = z * 1j + x[k] }; return z": 2 + 2j,
            "z = x[0] + 1j; y = z; while abs(y) < 3 { y *= z }; return y, grad(real(y), z)": [-4, -8 - 8j],
            "for k in range(3) { if x[k] > 1 { return x[k] * 1j } }; return 0": 2j,
            "return (x * 1j if i > 0 else x), (1j if i > 1 else 2)": [[1j, 2j, 3j], 2],
            "z = zeros([3], c64); z[i] = 1j; z[[0, 0]] += x[:2] * 1j; z[2:] = 5; return z": [3j, 1j, 5],
            "z = x * 1j; return vmap(lambda a: a * z[i] if imag(a) > 1 else -a)(z)": [-1j, -4, -6],
            "z = x * 1j; return vmap(lambda a: grad(imag(a * a), a))(z)": [2, 4, 6],
            "z = x * 1j; return grad(sum(real(recompute(lambda a: a * a)(z))), z)": [-2j, -4j, -6j],
            "z = x + 0j; f = custom_gradient(lambda a: a, lambda a, y, dy: 1j * dy)\n"
            "return grad(sum(real(f(z))), z)": [1j, 1j, 1j],
            "z = x * 1j; return grad(sum(real(z * stop_gradient(z))), z)": [-1j, -2j, -3j],
            "m = sparse([[0, 1], [1, 2]], [2, 1j], [2, 3]); return m @ x, (x[:2] * 1j) @ m": [
                [4, 3j],
                [0, 2j, -2],
            ],
        },
        device,
    )


def test_numbers_stay_numbers():
    check_all(
        {
            "return (1 + 2j) * 1J, 1e1j / 2, (3 + 4j).imag, abs(3 + 4j), sqrt(-4 + 0j)": [
                -2 + 1j,
                5j,
                4,
                5,
                2j,
            ],
            "return conj(1j), complex(1, 2), complex(3), real(2), sum([1, 1j])": [-1j, 1 + 2j, 3, 2, 1 + 1j],
            "return angle(-1j, deg=True), angle(-1, deg=True)": [-90, 180],
            "return round(1.3 - 2.6j), round(1.46j, 1)": [1 - 3j, 1.5j],
            "return [1j * 1j == -1, 1j in [1j], isnan((-1) ** 0.5), isinf(complex(0, inf))]": [True] * 4,
        },
        "reference",
    )


def test_promotion():
    single, double = np.complex64, np.complex128
    cases = {
        "1j": single, "i * 1j": single, "x * 1j": single, "cast(x, f64) * 1j": double, "(x > 0) * 1j": single,
        "zeros(2, c64) + cast(i, f64)": double, "zeros(2, c64) + i": single, "zeros(2, c128) * x[0]": double,
        "ones(2, c64) * 0.5": single, "array([1, 2j])": single, "complex(i, i)": single,
        "complex(cast(x, f64), 1)": double, "abs(x * 1j)": np.float32, "var(ones(2, c128))": np.float64,
        "imag(i)": np.int64, "cast(i, u64) + zeros(2, c64)": single, "cast(x * 1j, bool)": np.bool_,
    }  # fmt: skip
    assert [each.dtype for each in run(f"return {', '.join(cases)}")] == list(cases.values())
    results = run("default f64§return 1j, i * 1j, array([1j]), complex(i, i), x * 1j")
    assert [each.dtype for each in results] == [double] * 4 + [single]


def test_a_complex_number_made_of_numbers_takes_the_precision_that_it_meets(loads):
    text = """graph f(z) {
        t = 0.0
        for k in range(3) { t += 0.1; z = z * exp(1j * t) + exp(1j * pi * k / 7) }
        return z + where(real(z) > 0, 0.1j, 0.3) * complex(t, 0.7)
    }"""
    right = z = np.array([3 + 1j, -2j])
    for k in range(3):
        right = right * np.exp(0.1j * (k + 1)) + np.exp(1j * np.pi * k / 7)
    right += np.where(right.real > 0, 0.1j, 0.3) * (0.3 + 0.7j)
    assert_allclose(loads(text).f(z), right, 1e-14, strict=True)
    assert not re.search(r"f64\[2, 2\]", loads(text).f.emit("optimized", z.astype(np.complex64)))


def test_widening_a_computed_c64_warns():
    with pytest.warns(UserWarning, match="a computed c64 is widened to c128"):
        run("return exp(1j * x) * cast(x, f64)")
    run("return complex(x, 0.5) * cast(x, f64)")  # which lost nothing


@each_of(
    {
        "return x * 1j < 1": "no order ... abs(z)",
        "return 1j < 1": "cannot apply '<'",
        "return max(x * 1j)": "no order",
        "return max(1j, 2)": "no order",
        "return argmin(x * 1j)": "no order",
        "return cummax(x * 1j)": "no order",
        "return sort(x * 1j)": "complex",
        "return relu(x * 1j)": "in relu ... no order",
        "return softmax(x * 1j)": "in softmax ... no order",
        "return floor(x * 1j)": "floor does not take complex numbers",
        "return erf(1j)": "erf does not take complex numbers",
        "return x * 1j % 2": "'%' does not take",
        "return ~(x * 1j)": "a bitwise operator does not take",
        "return bitcast(x * 1j, u64)": "neither takes nor gives complex",
        "return cast(x * 1j, f32)": "does not convert to f32 ... real(z)",
        "return array([1j], f64)": "does not convert to f64",
        "x[0] = 1j": "cannot store c64 ... real(z)",
        "graph f(a: f32[3]) { return a }§return f(x * 1j)": "must be f32[3] ... real(z)",
        "z = x * 1j; z.real = x": "cannot assign to '.real' ... complex(re, im)",
        "for k in range(3) { x = fft(x) }; return x": "but c64[3] at the end ... cast(x, c64)",
        "return zeros(3, complex)": "expected an element type ... c64 and c128",
        "return x[1j]": "must be an integer",
        "return complex(x, 1j)": "must be real",
        "return grad(sum(x * 1j), x)": "has no gradient ... real(y)",
        "z = x * 1j; return jacobian(z * z, z)": "not one matrix ... jvp",
        "z = x * 1j; return hessian(sum(abs(z)), z)": "not one matrix",
        'kernel k(a: c64[3]) -> (b: f32[3]) { c """ """ }§return k(x * 1j)': "neither takes nor gives",
    }
)
def test_what_has_no_meaning_is_refused(snippet, expected):
    refused(snippet, expected)


def test_a_program_may_use_the_new_names_as_its_own():
    text = """
        const c64 = f64
        graph angle(a: c64[3]) { return a }
        graph count(p) { state p.real = 7; state p.conj = 8; state p.mT = 10 }
        graph read(p) { return p.mT + p.real + p.conj + p.imag[0, 0] }
        state w = ones([2, 2])
        §complex = 2; count(w); return angle(x) * complex, read(w), record(imag=3).imag"""
    doubled, *others = run(text)
    assert_array_equal(doubled, np.array([2.0, 4, 6]), strict=True)
    assert others == [25, 3]


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_chain_is_one_kernel_and_small_loops_sink(target):
    text = """
        graph turn(z, x) { return z * exp(1j * x) }
        graph chain(z, x) { return turn(z * z + conj(z), x) / (z + 2) }
        graph scaled(z, x) { return x * z }
        graph product(z, x) { return x @ z }
        graph applied(z, x) { return conj(z).T @ z[1] }
        graph escape(c) { z, n = 0j, 0; while abs(z) < 2 and n < 50 { z = z * z + c; n += 1 }; return n }
        graph picture(z, x) { return vmap(vmap(escape))(z) }"""
    model, given = mlgraph.loads(text, target), (np.ones((300, 300), "c8"), np.ones((300, 300), "f4"))
    assert model.chain.emit("buffered", *given).count("launch") == 1
    assert model.scaled.emit("optimized", *given).count('"multiply"') == 2
    assert model.product.emit("optimized", *given).count("contract") == 2
    assert "mlg-merge-products" not in model.applied.explain(*given).to_text()
    assert "for each of 90,000 rows" in model.picture.explain(*given).to_text()
