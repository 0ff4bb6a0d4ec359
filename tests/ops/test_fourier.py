"""Fourier transforms against NumPy's in long double, through every path of each device."""

import shutil

import numpy as np
import pytest

import mlgraph
from mlgraph.exec.host import processor

RNG = np.random.default_rng(0)


def reals(*shape, dtype=np.float64):
    return RNG.normal(size=shape).astype(dtype)


def pairs(*shape, dtype=np.float64):
    return reals(*shape, dtype=dtype) + 1j * reals(*shape, dtype=dtype)


def program(cases):
    lines = [f"x = inputs[{number}]\nresults += [{text}]" for number, (text, _) in enumerate(cases)]
    return "\n".join(["graph f(inputs) {", "results = []", *lines, "return results }"])


def check(loads, cases, **options):
    """The error is relative to the whole result, in units of the type's epsilon."""
    results = loads(program(cases), **options).f([x for _, x in cases])
    for (text, x), actual in zip(cases, results, strict=True):
        like = eval(text, vars(np.fft) | {"x": x})
        right = eval(text, vars(np.fft) | {"x": x.astype(np.result_type(x, np.longdouble))})
        assert (actual.dtype, actual.shape) == (like.dtype, like.shape), text
        assert np.linalg.norm(actual - right) <= 4 * np.finfo(x.dtype).eps * np.linalg.norm(right), text


def test_each_kind_of_length_and_layout(loads, device):
    cases = [
        ("fft(x)", pairs(19, 8 * 3 * 7)),  # rows, and more than fill the lanes
        ("ifft(x, axis=1)", pairs(2, 2 * 5 * 11, 21)),  # columns, some of which straddle two sheets
        ("rfft(x, axis=0)", reals(32, 17)),
        ("irfft(x, axis=0)", pairs(18, 17)),
        ("irfft2(x)", pairs(18, 12)),  # which no real signal has
        ("rfft(x, axis=1)", reals(2, 6000, 3)),  # folded
        ("irfft(x)", pairs(1025)),
        ("irfft(x, 27)", pairs(5, 14)),
        ("fft(x)", pairs(3, 131)),  # a prime for Bluestein's way
        ("rfft2(x)", reals(36, 40, dtype=np.float32)),
    ]
    check(loads, cases[3:5] + cases[-1:] if device == "emulator" else cases)  # cuFFT treats all lengths alike


def test_a_short_chirp_is_stored_and_a_long_one_computed():
    assert '"cos"' not in mlgraph.loads("graph f(x) { return fft(x) }", "cpu").f.emit("fused", pairs(131))
    check(mlgraph.loads, [("fft(x)", pairs(131_101, dtype=np.float32))], device="reference")


def test_another_compiler_and_vector_width(monkeypatch):
    if not shutil.which("clang"):
        pytest.skip("clang is not installed")
    monkeypatch.setenv("CC", "clang")
    monkeypatch.setattr("mlgraph.exec.host.processor", lambda: processor()._replace(vector_bytes=16))
    check(mlgraph.loads, [("rfft2(x)", reals(16, 16, dtype=np.float32))], device="cpu")


def test_keywords_are_numpys():
    x, z = reals(3, 4, 5), pairs(3, 4, 5)
    cases = [
        ('fft(x, 7, 0, "ortho")', x),
        ('ifft(x, n=1, norm="forward")', z),
        ("fft2(x, [2, 6])", z),
        ('ifft2(x, axes=[2, 0], norm="ortho")', z),
        ('fftn(x, [-1, 3], [0, 1], "forward")', x),
        ("ifftn(x)", z.astype(np.complex64)),
        ("rfftn(x, axes=[2, 0, 1])", x),
        ("rfft(x, 1)", x),
        ('irfftn(x, [2, 7], [2, 0], "ortho")', z),
        ("irfft(x, 1)", x),
        ("irfft(x, 2)", z),
        ("fft(x)", pairs(0, 20)),
        ("irfft(x)", pairs(0, 3)),
        ("fftshift(x)", z),
        ("ifftshift(x, axes=[0, 2])", x),
    ]
    check(mlgraph.loads, cases, device="reference")


def test_frequencies_and_integers():
    text = """graph f(d) {
        return fftfreq(5), fftfreq(6, d), rfftfreq(7, d), fft([1, 2, 3, 4]), fftn(ones([2, 3]), [2])
    }"""
    odd, even, half, exact, last = mlgraph.loads(text, device="reference").f(np.array(0.1))
    np.testing.assert_array_equal(odd, np.fft.fftfreq(5).astype("f"), strict=True)
    np.testing.assert_array_equal(even, np.fft.fftfreq(6, 0.1), strict=True)
    np.testing.assert_array_equal(half, np.fft.rfftfreq(7, 0.1), strict=True)
    np.testing.assert_array_equal(exact, np.array([10, -2 + 2j, -2, -2 - 2j], np.complex64), strict=True)
    np.testing.assert_array_equal(last, [[2, 0], [2, 0]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fft(x, 0)", "at least one point, not 0"),
        ("irfft(x[:, :1])", "at least one point, not 0"),
        ("fft(x, axis=2)", "axis 2"),
        ("fft2(x, [4])", "a length for each of the 2 axes"),
        ('fft(x, norm="unitary")', "the norm must be"),
        ("rfft(x * 1j)", "a real transform cannot take"),
        ("rfftn(x[0, 0])", "needs an axis"),
        ("fftfreq(4, 0)", "the spacing cannot be 0"),
    ],
)
def test_bad_arguments_are_refused(text, message):
    with pytest.raises(mlgraph.CompileError, match=message):
        mlgraph.loads(f"graph f(x) {{ return {text} }}", device="reference").f(reals(2, 3))


def test_a_gradient_under_vmap_is_a_transform_and_lines_stay_apart():
    """By Parseval's theorem, the gradient is 2 n x."""
    x = reals(5, 48)
    x[2, 7] = np.nan
    text = "graph f(x) { return vmap(lambda row: grad(sum(abs(fft(row)) ** 2), row))(x) }"
    right = 96 * x
    right[2] = np.nan
    np.testing.assert_allclose(mlgraph.loads(text, device="cpu").f(x), right, atol=1e-11)


def schedules(text, x, **options):
    plan = mlgraph.loads(text, **options).f.emit("fused", x)
    return [name for name in ("fourier", "cufft") for _ in range(plan.count(f'schedule = "{name}"'))]


def test_which_schedule_is_taken():
    text, x = "graph f(x) { return fft2(x) }", pairs(16, 32)
    assert schedules(text, x, device="cpu") == ["fourier"] * 2
    assert schedules(text, x, device="gpu") == ["cufft"]
    assert not schedules(text, x, device="cpu", disable="fft-in-lanes")
    assert not schedules(text, x, device="gpu", disable="use-cufft")


def test_a_loop_of_tiny_transforms_is_one_kernel():
    text = "graph f(x) { for t in range(100) { x = tanh(irfft(0.5 * rfft(x))) }\nreturn x }"
    assert "loop_" in mlgraph.loads(text, device="cpu").f.emit("buffered", reals(8))


def test_a_loop_saves_nothing_that_the_rules_do_not_read():
    text = """graph f(x) {
        y = x
        for t in range(100) { y = sin(irfft(rfft(y))) }
        return grad(sum(y), x)
    }"""
    assert "saves 51.2 kB for 100" in str(mlgraph.loads(text, device="cpu").f.explain(reals(64)))


def test_a_transform_and_a_convolution_compile_together():
    x, w = reals(2, 8, 32, 32, dtype=np.float32), reals(8, 8, 3, 3, dtype=np.float32)
    text = "graph f(x, w) { return conv2d(irfft(rfft(x)), w, stride=2), conv2d(x, w, stride=2) }"
    np.testing.assert_allclose(*mlgraph.loads(text, "cpu").f(x, w), atol=1e-4)
