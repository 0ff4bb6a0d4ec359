"""f16 and bf16 on their way in and out: arguments, DLPack, states, checkpoints, files and commands."""

import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import mlgraph
from mlgraph.api import model as calls
from mlgraph.cli import main

KINDS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}
VALUES = np.float32([1.5, -3, 0.1, 300])
EVERY_PATTERN = np.arange(2**16, dtype=np.uint16)

halves = pytest.mark.parametrize("name, kind", KINDS.items(), ids=KINDS)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def same(actual, expected):
    assert actual.dtype == expected.dtype
    assert_array_equal(actual.view(f"u{actual.itemsize}"), expected.view(f"u{actual.itemsize}"))


def identity(name):
    return mlgraph.loads(f"graph f(x: {name}[N]) {{ return x }}", device="reference").f


def test_a_typed_parameter_keeps_halves_and_an_untyped_one_widens_them(loads, device):
    model = loads("graph typed(a: f16[N], b: bf16[N]) { return a, b }\ngraph untyped(a, b) { return a, b }")
    given = [VALUES.astype(kind) for kind in KINDS.values()]
    resident = [mlgraph.to_device(each, device) for each in given]
    for arguments in (given, given, resident, [np.repeat(each, 2)[::2] for each in given]):
        for kept, wide, each in zip(model.typed(*arguments), model.untyped(*arguments), given):
            same(kept, each)
            same(wide, each.astype(np.float32))
    kept = model.typed(*resident, keep_on_device=True)
    for _ in range(2):  # each takes the other's type, and so must not pass as it is
        assert_array_equal(model.typed(*kept[::-1])[0], given[1].astype(np.float16))
        assert_array_equal(model.typed(*kept)[0], given[0])


@halves
def test_a_typed_parameter_rounds_what_it_is_given(name, kind):
    f = identity(name)
    for given in (VALUES, VALUES.astype(float), VALUES.tolist(), np.int64([1, 2049]), np.float64([1e300])):
        with np.errstate(over="ignore"):
            same(f(given), np.array(given).astype(kind))
    with pytest.raises(mlgraph.InputError, match=f"is complex, which does not fit in {name}"):
        f(VALUES * 1j)
    with pytest.raises(mlgraph.InputError, match="takes i32, but was given floats"):
        identity("i32")(VALUES.astype(kind))


def test_a_result_goes_back_in_by_the_quick_call(monkeypatch):
    f = mlgraph.loads("graph f(x: bf16[4]) { return -x }", device="cpu").f
    negated = f(VALUES)
    monkeypatch.setattr(calls, "Arguments", None)
    same(f(negated), VALUES.astype(ml_dtypes.bfloat16))


@halves
def test_a_sparse_matrix_of_halves(loads, name, kind):
    matrix, x = scipy.sparse.csr_array(np.diag(VALUES)), np.full(4, 2, kind)
    f = loads(f"graph f(a: sparse {name}[N, N], x: {name}[N]) {{ return a @ -x, grad(sum(a @ x), x) }}").f
    for actual, expected in zip(f(matrix, x), (-2 * VALUES, VALUES)):
        same(actual, expected.astype(kind))


@halves
def test_pytorch_shares_halves_both_ways(loads, name, kind):
    torch = pytest.importorskip("torch")
    x = torch.tensor(VALUES, dtype=getattr(torch, np.dtype(kind).name), requires_grad=True)
    model = loads(f"state w: {name}[4]\ngraph f(x: {name}[4]) {{ return -x }}")
    assert calls.Arguments("f", model.f._parameters, [x], {}).arrays(["x"])["x"].ctypes.data == x.data_ptr()
    for _ in range(2):
        shared = torch.from_dlpack(result := model.f(x))
        assert shared.data_ptr() == result.ctypes.data
        torch.testing.assert_close(shared, -x, rtol=0, atol=0)
    model.state["w"] = x.repeat_interleave(2)[::2]
    torch.testing.assert_close(torch.from_dlpack(model.state["w"][1:]), x[1:], rtol=0, atol=0)


@pytest.mark.slow  # importing JAX takes seconds
@halves
def test_jax_takes_and_gives_halves(name, kind):
    jnp = pytest.importorskip("jax.numpy")
    x = VALUES.astype(kind)
    result = identity(name)(jnp.asarray(x))
    for each in (result, jnp.from_dlpack(result), jnp.asarray(result)):
        same(np.asarray(each), x)


def test_a_bf16_result_behaves_as_any_array():
    plain, result = VALUES.astype(ml_dtypes.bfloat16), identity("bf16")(VALUES)
    assert (repr(result), str(result)) == (repr(plain), str(plain))
    assert type(result + result) is type(pickle.loads(pickle.dumps(result))) is np.ndarray
    assert type(result.max()) is ml_dtypes.bfloat16
    same(np.from_dlpack(result.astype(np.float32)), plain.astype(np.float32))


@halves
def test_a_checkpoint_keeps_every_bit(loads, name, kind):
    text = f"state w: {name}[65536]\ngraph f() {{ w := flip(w) }}"
    model, resumed = loads(text), loads(text)
    model.state["w"] = EVERY_PATTERN.view(kind)
    model.f()
    model.state.save("run.safetensors")
    with safe_open("run.safetensors", "numpy") as file:
        assert (file.get_slice("w").get_dtype(), file.metadata()["mlgraph.format"]) == (name.upper(), "1")
    resumed.state["w"] = 1
    resumed.state.load("run.safetensors")
    resumed.f()
    same(resumed.state["w"], EVERY_PATTERN.view(kind))


@halves
def test_a_checkpoint_loads_into_any_float_type(name, kind):
    every = {**KINDS, "f32": np.float32, "f64": np.float64}
    model = mlgraph.loads("".join(f"state {each}_: {each}[4]\n" for each in every), device="reference")
    for saved in (VALUES, VALUES.astype(kind)):
        save_file({f"{each}_": saved for each in every}, "w.safetensors")
        model.state.load("w.safetensors")
        for each, own in every.items():
            same(model.state[f"{each}_"], saved.astype(own))


@halves
def test_a_failed_load_puts_halves_back(name, kind):
    model = mlgraph.loads(f"state a: {name}[4]\nstate b: i32[4]", device="reference")
    model.state["a"] = VALUES
    save_file(dict.fromkeys("ab", np.ones(4, kind)), "w.safetensors")
    with pytest.raises(mlgraph.InputError, match="takes i32, but was given floats"):
        model.state.load("w.safetensors")
    same(model.state["a"], VALUES.astype(kind))


@halves
@pytest.mark.parametrize("path", ["x.npy", "x.npz", "x.safetensors"])
def test_load_keeps_halves_only_if_it_is_given_their_type(name, kind, path):
    x = VALUES.astype(kind)
    np.save("x.npy", x), np.savez("x.npz", x=x), save_file({"x": x}, "x.safetensors")
    text = f"""state w: {name}[4] = load("{path}")
        graph f() {{ return w, load("{path}", dtype={name}), load("{path}") }}"""
    for actual, expected in zip(mlgraph.loads(text, device="reference").f(), (x, x, x.astype(np.float32))):
        same(actual, expected)
    with pytest.raises(mlgraph.InputError, match=r"holds 1\.5, which does not fit in i32"):
        mlgraph.loads(f'const x = load("{path}", dtype=i32)')


@pytest.mark.parametrize("saved", [ml_dtypes.bfloat16, np.float32])
def test_weights_are_read_with_no_wider_copy(saved):
    save_file({"w": np.ones(2**22, saved)}, "w.safetensors")
    mlgraph.loads("state w = 1")  # imports the compiler
    tracemalloc.start()
    try:
        model = mlgraph.loads('state w = load("w.safetensors", dtype=bf16)', device="reference")
        calls.engine_of(model).store.read_files()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 2**23 <= peak < 1.5 * 2**23
    same(model.state["w"], np.ones(2**22, ml_dtypes.bfloat16))


@halves
def test_the_command_line(name, kind, tmp_path, capsys):
    text = f"""graph f(x: {name}[N]) {{ return x + x }}
        graph g(a: sparse {name}[3, 9]) {{ return a @ ones([9], {name}) }}"""
    (tmp_path / "p.mlg").write_text(text)

    def run(*words):
        assert main(["run", "p.mlg", *words, "--device", "reference"]) == 0
        return capsys.readouterr().out

    assert [float(each) for each in run("f", "x=[1.5,-3]").strip("[]\n").split()] == [3, -6]
    run("f", "x=random", "N=5", "-o", "y.safetensors")
    y = load_file("y.safetensors")["result"]
    assert (y.dtype, len(set(y))) == (kind, 5)
    run("f", "x=y.safetensors", "-o", "z.npy")
    same(np.load("z.npy"), (y + y).astype(np.float32 if name == "bf16" else kind))
    assert len(run("g", "a=random").strip("[]\n").split()) == 3


def test_a_nan_is_traced_to_the_overflow_of_a_half():
    text = "graph f(x: f16[2]) {\n y = x * x\n return pad(cast(y, bf16) - cast(y, bf16), 1)\n}"
    with pytest.raises(mlgraph.RunError, match=r"(?s)subtract\(inf, inf\) made a NaN at \[1\].*300, 300"):
        mlgraph.loads(text, check_nan=True).f([2, 300])


@halves
def test_check_nan_sees_halves(name, kind):
    text = f"""graph root(x: {name}[2]) {{ return concatenate([x, sqrt(x)]) }}
        graph chosen(x: {name}[2]) {{ return where(x > 0, sqrt(x), 0) }}
        graph hidden(x: {name}[2]) {{ return grad(sum(square(sqrt(x))), x) }}"""
    model = mlgraph.loads(text, check_nan=True)
    with pytest.raises(mlgraph.RunError, match=r"sqrt\(-4\) made a NaN at \[1\]"):
        model.root([1, -4])
    with pytest.raises(mlgraph.RunError, match=r"'x' already held a NaN at \[0\]"):
        model.root([np.nan, 1])
    same(model.chosen([4, -4]), np.array([2, 0], kind))
    with pytest.warns(UserWarning, match="a zero gradient hid it"):
        model.hidden([0, 1])
