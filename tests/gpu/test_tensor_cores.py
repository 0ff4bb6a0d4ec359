"""Products and convolutions on tensor cores and in cuBLAS. Small integers make every answer exact."""

import re

import numpy as np
import pytest
from gpu_cases import only_with_tensor_cores, pytest_generate_tests  # noqa: F401
from numpy.testing import assert_array_equal

import mlgraph
from mlgraph.api import proof
from mlgraph.api.devices import Device
from mlgraph.core.elements import NUMPY_TYPES
from mlgraph.dialects.module import print_module
from mlgraph.dialects.parsing import parse_module
from mlgraph.exec.storage.cache import Cache
from mlgraph.transforms.base import Compilation
from mlgraph.transforms.implement import cublas
from mlgraph.transforms.pipeline import Advance

ON_CORES = "product on tensor cores"
TYPES = {"f16": "f16", "bf16": "bf16", "tf32": "f32"}


def integers(dtype, *shapes):
    random = np.random.default_rng(0)
    return [random.integers(-3, 4, shape).astype(NUMPY_TYPES[dtype]) for shape in shapes]


def kinds(graph, *arguments):
    return [kernel["kind"] for kernel in graph.explain(*arguments).to_dict()["kernels"]]


def graph_of(body, format_, device, parameters="a, b", **options):
    """The parameters keep their half type, which they would not without one."""
    typed = ", ".join(
        f"{name}: {TYPES[format_]}[{name.upper()}0, {name.upper()}1]" for name in parameters.split(", ")
    )
    precision = "tf32" if format_ == "tf32" else "exact"
    return mlgraph.loads(f"graph f({typed}) {{ {body} }}", device, precision=precision, **options).f


@pytest.mark.parametrize("format_", TYPES)
def test_each_layout_with_ragged_sizes_fused_operands_and_an_epilogue(gpu, format_, monkeypatch):
    monkeypatch.setenv("MLGRAPH_EMULATOR", "reverse" if format_ == "bf16" else "")
    body = """return (
        matmul(a, b, dtype=f32), matmul(b.T, a.T, dtype=f32),
        relu(matmul(abs(a[1:, 3:]), pad(b[4:, 1:], [[1, 0], [0, 0]]), dtype=f32) - 1), -b.T @ b,
    )"""
    f, arguments = graph_of(body, format_, gpu), integers(TYPES[format_], (72, 88), (88, 56))
    a, b = (each.astype(np.float32) for each in arguments)
    fused = np.maximum(abs(a[1:, 3:]) @ np.pad(b[4:, 1:], [[1, 0], [0, 0]]) - 1, 0)
    expected = a @ b, b.T @ a.T, fused, (-b.T @ b).astype(arguments[0].dtype)
    for ours, right in zip(f(*arguments), expected, strict=True):
        assert_array_equal(ours, right)
    assert kinds(f, *arguments).count(ON_CORES) == 4
    assert "cp.async.cg" in f.emit("cuda", *arguments)


def test_the_largest_tile(gpu):
    text = "graph f(a: bf16[192, 128, 48], b: bf16[48, 128]) { return matmul(a, b, dtype=f32) }"
    f, (a, b) = mlgraph.loads(text, gpu, disable="use-cublas").f, integers("bf16", (192, 128, 48), (48, 128))
    assert_array_equal(f(a, b), a.astype(np.float32) @ b.astype(np.float32))
    assert "__launch_bounds__(256)" in f.emit("cuda", a, b)


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_a_convolution_and_its_gradients(gpu, precision):
    text = """graph f(x, w, u) {
        y = conv2d(x, w, padding=1)
        return [y] + grad(sum(y * u), [x, w])
    }"""
    arguments = integers("f32", (2, 16, 9, 10), (24, 16, 3, 3), (2, 24, 9, 10))
    f = mlgraph.loads(text, gpu, precision=precision).f
    for ours, right in zip(f(*arguments), mlgraph.loads(text, "reference").f(*arguments), strict=True):
        assert_array_equal(ours, right)
    assert kinds(f, *arguments).count(ON_CORES) == 3


def test_the_plain_schedule_takes_tiny_products_mixed_types_and_older_cards():
    square, body = integers("bf16", (64, 64), (64, 64)), "return a @ b"
    assert kinds(graph_of(body, "bf16", "emulator"), *square) == [ON_CORES]
    assert kinds(graph_of(body, "bf16", "emulator"), *integers("bf16", (64, 8), (8, 64))) == ["product"]
    assert kinds(graph_of("return a @ (cast(b, f32) / 3)", "bf16", "emulator"), *square) == ["product"]
    assert kinds(graph_of(body, "bf16", "emulator", disable="use-tensor-cores"), *square) == ["product"]
    assert "mlg_gpu.mma" not in lowered_for(75, graph_of(body, "bf16", "emulator"), *square)


def lowered_for(architecture, graph, *arguments):
    text = graph.emit("optimized", *arguments)
    module = parse_module(
        text.replace("architecture = #mlg_tensor.int<90>", f"architecture = #mlg_tensor.int<{architecture}>")
    )
    assert module.attributes["mlg.gpu_architecture"].data == architecture
    Advance().apply(Compilation(), module)
    return print_module(module)


@pytest.mark.parametrize("format_", TYPES)
def test_cublas_reads_and_writes_halves_where_they_lie(gpu, format_):
    f = graph_of("return a[8:] @ b.T, matmul(b, a.T, dtype=f32)", format_, gpu)
    arguments = integers(TYPES[format_], (1032, 256), (1024, 256))
    a, b = (each.astype(np.float32) for each in arguments)
    narrow, wide = f(*arguments)
    assert_array_equal(narrow, (a[8:] @ b.T).astype(arguments[0].dtype))
    assert_array_equal(wide, b @ a.T)
    assert kinds(f, *arguments) == ["cublas"] * 2
    assert f.emit("fused", *arguments).count('function = "gemm_ex"') == 2


def test_cublas_gets_bf16_widened_on_an_older_card():
    for dtype, function in ("bf16", "gemm"), ("f16", "gemm_ex"):
        f, arguments = graph_of("return a @ b", dtype, "emulator"), integers(dtype, *[(1024, 1024)] * 2)
        assert f'function = "{function}"' in lowered_for(75, f, *arguments)


def test_an_odd_vocabulary_is_padded_once_for_all_three_products(gpu, monkeypatch):
    monkeypatch.setattr(cublas, "LEAST_OPERATIONS", {"f32": 0})
    monkeypatch.setattr(cublas, "LEAST_PADDED_OPERATIONS", 0)
    monkeypatch.setattr(cublas, "SHORTEST_PADDED_SIDE", 0)
    text = """graph f(h, table, u) {
        logits = h @ table.T
        return [logits] + grad(sum(logits * u), [h, table])
    }"""
    h, table, u = arguments = integers("f32", (136, 128), (131, 128), (136, 131))
    f = mlgraph.loads(text, gpu, precision="bf16").f
    for ours, right in zip(f(*arguments), (h @ table.T, u @ table, u.T @ h), strict=True):
        assert_array_equal(ours, right)
    stored = re.findall(r"mlg_kernel\.fused\(.* : (.*) do", f.emit("fused", *arguments))
    halves = sorted(re.findall(r"bf16\[(.*?)\]", " ".join(stored)))
    assert halves == ["136, 128", "136, 128", "136, 136"]  # `h`, the table and `u`


@pytest.mark.parametrize("format_", TYPES)
def test_the_card_passes_the_runtimes_own_trial(gpu, format_):
    if gpu == "emulator":
        pytest.skip("test_cupy_calls.py tries it on the stand-in for a card")
    assert proof.passes_trial(Device(gpu, Cache()), format_)
