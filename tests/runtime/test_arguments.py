"""What callers may pass, and what they get back."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import mlgraph
from mlgraph.exec.storage.files import read_array

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


LAYOUTS = {
    "fortran": np.asfortranarray(VALUES),
    "strided": np.repeat(VALUES, 2, 1)[:, ::2],
    "reversed": VALUES[::-1].copy()[::-1],
    "big-endian": VALUES.astype(">f4"),
    "unaligned and read-only": unaligned(VALUES),
    "list": VALUES.tolist(),
    **{name: VALUES.astype(name) for name in ("f2", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")},
}


def test_arrays_of_any_layout_and_width_give_one_result(loads):
    model = loads("graph f(x: f32[R, C]) { return 2 * x[:, ::-1] }")
    for name, array in LAYOUTS.items():
        model.f(VALUES)  # so that the native shortcut sees the next call first
        assert_array_equal(model.f(array), 2 * VALUES[:, ::-1], name, strict=True)


def test_saved_arrays_of_any_layout_read_back(tmp_path):
    for name, array in LAYOUTS.items():
        np.save(path := tmp_path / f"données {name}.npy", array)
        assert_array_equal(read_array(path), VALUES)
        assert read_array(path).dtype.isnative


@pytest.mark.parametrize("damage", ["empty", "truncated", "objects", "text", "missing"])
@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors"])
def test_a_damaged_file_is_named(tmp_path, suffix, damage):
    from safetensors.numpy import save_file

    path = tmp_path / f"x{suffix}"
    array = np.array([{}, None]) if damage == "objects" and suffix != ".safetensors" else np.ones(1000)
    {".npy": np.save, ".npz": np.savez, ".safetensors": lambda p, x: save_file({"x": x}, p)}[suffix](
        path, array
    )
    if damage == "missing":
        path.unlink()
    elif array.dtype != object:
        path.write_bytes({"empty": b"", "text": b"1,2,3\n"}.get(damage, path.read_bytes()[:500]))
    with pytest.raises(mlgraph.InputError, match=f"x{suffix}"):
        read_array(path)


@pytest.mark.parametrize(
    ("arguments", "keywords", "words"),
    [
        (([1.5], [1]), {}, "takes i32, but was given floats"),
        (([2**40], [1]), {}, "does not fit in i32"),
        (([1, 2], [1]), {}, "'i' makes N 2"),
        (([[1]], [1]), {}, r"must be i32\[N\], but it is i32\[1, 1\]"),
        (([1],), {}, "needs an argument for 'x'"),
        (([1], [1], [1]), {}, "takes 2 arguments, not 3"),
        (([1],), {"y": [1]}, "no parameter 'y'"),
        (([1], "one"), {}, "must be an array of numbers"),
        (([1], [[1], [2, 3]]), {}, "rows differ in length"),
        (([1], np.ones(1, complex)), {}, "complex"),
    ],
)
def test_a_bad_argument_says_why(arguments, keywords, words):
    model = mlgraph.loads("graph f(i: i32[N], x: f32[N]) { return i + x }", device="reference")
    with pytest.raises(mlgraph.InputError, match=words):
        model.f(*arguments, **keywords)


def test_results_nest_as_the_graph_returns_them(loads):
    model = loads("""
        graph nothing(x) { assert x[0] > 0 }
        graph nested(x, scale=2) { return x, [x * scale, None, "text"], 3 }""")
    x = np.float32([1])
    for _ in range(2):  # the second call takes the shortcut
        assert model.nothing(x) is None
        assert model.nested(x) == (1, (2, None, "text"), 3)
    assert model.nested(x, scale=5)[1][0] == 5
    assert model.nested(x)[1][0] == 2


def test_dlpack_arguments(loads):
    class Foreign:
        def __dlpack__(self, **options):
            return VALUES.__dlpack__(**options)

        def __dlpack_device__(self):
            return VALUES.__dlpack_device__()

    assert_array_equal(loads("graph f(x) { return -x }").f(Foreign()), -VALUES)


def test_to_device_copies_once(loads, device):
    x = VALUES.copy()
    handle = mlgraph.to_device(x, device)
    x[:] = 0
    assert_array_equal(loads("graph f(x) { return -x }").f(handle), -VALUES)


def test_pytorch_tensors_that_dlpack_would_misreport():
    torch = pytest.importorskip("torch")
    f = mlgraph.loads("graph f(x: f32[N]) { return x * 2 }", device=torch.device("cpu")).f
    assert f(torch.tensor([1 + 2j, 3 + 4j]).conj().imag).tolist() == [-4, -8]
    assert f(torch.tensor([1.5, -3], requires_grad=True).bfloat16()).tolist() == [3, -6]


def test_bfloat16_in_arrays_and_files(tmp_path):
    from safetensors.numpy import save_file

    x = np.array([[1.5, -3], [0, 256]], pytest.importorskip("ml_dtypes").bfloat16)
    save_file({"other": np.ones(3), "w": x}, tmp_path / "b.safetensors")
    model = mlgraph.loads("state w: f32[2, 2]\ngraph f(x: f32[2, 2]) { return x + w }", device="reference")
    model.state.load(tmp_path / "b.safetensors", strict=False)
    assert model.f(x).tolist() == [[3, -6], [0, 512]]


def test_numbers_for_typed_scalars_are_checked_on_every_call():
    graph = mlgraph.loads("graph f(n: i8, rate: f32) { return n, rate }", device="cpu").f
    for given in [(1, 0.5), (-128, 0.1), (127, 3), (True, 1e39)]:
        with np.errstate(over="ignore"):
            assert graph(*given) == (np.int8(given[0]), np.float32(given[1]))
    with pytest.raises(mlgraph.InputError, match="128, which does not fit in i8"):
        graph(128, 0.5)
    with pytest.raises(mlgraph.InputError, match="floats"):
        graph(1.0, 0.5)
