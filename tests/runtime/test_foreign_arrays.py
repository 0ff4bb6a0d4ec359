"""Arrays from other libraries, as arguments, as new values of a state and in `to_device`.

The stand-ins answer as JAX 0.10 and PyTorch 2.13 do, so that these tests need neither.
"""

import enum

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from numpy.testing import assert_array_equal

import mlgraph

VALUES = np.float32([[0, 1], [2, 3]])
PROGRAM = """
state w: f32[2, 2]
graph typed(x: f32[2, 2]) { return x }
graph untyped(x) { return x @ eye(2) }
graph typed_sparse(x: sparse f32[2, 2]) { return x @ eye(2) }
"""
CUDA_HOST, METAL, ROCM_HOST = 3, 8, 11  # DLPack's codes


class Exported:
    def __init__(self, device):
        self._device = device

    def __dlpack__(self, **options):
        return VALUES.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._device, 0


class Unexportable:
    def __dlpack__(self, **options):
        raise BufferError("it lies on two devices")

    __dlpack_device__ = __dlpack__


class Gathering:
    def __array__(self, dtype=None, copy=None):
        return VALUES


class Sharded(Unexportable, Gathering):
    pass


class OnMetal(Exported, Gathering):
    pass


@pytest.fixture
def numpy_2_0(monkeypatch):
    """Its `from_dlpack` takes no keywords."""
    from_dlpack = np.from_dlpack
    monkeypatch.setattr(np, "from_dlpack", lambda x, /: from_dlpack(x))


@pytest.fixture
def model():
    return mlgraph.loads(PROGRAM, device="reference")


@pytest.mark.parametrize(
    "x",
    [Sharded(), Exported(CUDA_HOST), Exported(ROCM_HOST), OnMetal(METAL), VALUES.astype(object)],
    ids=["sharded", "pinned by CUDA", "pinned by ROCm", "on another device", "boxed numbers"],
)
def test_an_array_is_taken_by_every_way_in(loads, device, numpy_2_0, x):
    model = loads(PROGRAM)
    model.state["w"] = x
    for got in (
        model.typed(x),
        model.untyped(x),
        model.state["w"],
        model.typed(mlgraph.to_device(x, device)),
    ):
        assert_array_equal(got, VALUES)


def test_a_refusal_gives_the_owners_reason(model):
    with pytest.raises(mlgraph.InputError, match=r"'x' of typed cannot be read .* two devices"):
        model.typed(Unexportable())


def test_each_array_of_a_list_is_read_as_it_would_be_alone(model):
    with pytest.raises(mlgraph.InputError, match="masked elements"):
        model.typed(list(np.ma.masked_equal(VALUES, 3)))
    stacked = mlgraph.loads("graph f(x: f32[2, 2, 2]) { return x }", device="reference").f
    assert_array_equal(stacked([VALUES, Exported(CUDA_HOST)]), [VALUES, VALUES])


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "float8_e4m3fn", "float4_e2m1fn"])
def test_narrow_floats_widen(model, name):
    narrow = VALUES.astype(getattr(pytest.importorskip("ml_dtypes"), name))
    assert_array_equal(model.untyped(narrow), VALUES, strict=True)


@pytest.mark.parametrize("base", ["csr_array", "csc_matrix", "coo_array", "dok_matrix", "lil_array"])
def test_a_subclass_of_a_sparse_matrix_is_sparse(loads, device, base):
    model, x = loads(PROGRAM), type("Adjacency", (getattr(scipy.sparse, base),), {})(VALUES)
    for got in (model.typed_sparse(x), model.untyped(x), model.untyped(mlgraph.to_device(x, device))):
        assert_array_equal(got, VALUES)
    with pytest.raises(mlgraph.InputError, match=r"(?s)must be dense.*toarray"):
        model.state["w"] = x


def test_not_everything_from_scipy_sparse_is_a_matrix(model):
    with pytest.raises(mlgraph.InputError, match=r"must be an array of numbers.*LinearOperator"):
        model.untyped(scipy.sparse.linalg.aslinearoperator(VALUES))


@pytest.mark.parametrize("text", [np.str_("same"), enum.Enum("Padding", {"SAME": "same"}, type=str).SAME])
def test_a_subclass_of_str_is_its_text(text):
    assert mlgraph.loads('graph f(how) { return how == "same" }', device="reference").f(text)


def test_a_pytorch_gradient_that_has_no_memory_is_zero(model):
    torch = pytest.importorskip("torch")
    x = torch.ones(2, 2, requires_grad=True)
    (slope,) = torch.autograd.grad(x.sgn().sum(), x)
    assert_array_equal(model.typed(slope), np.zeros((2, 2)))
