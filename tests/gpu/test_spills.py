"""NVRTC compiles every schedule for each generation of cards, with no spill. `make test-spills` runs all."""

from itertools import product

import numpy as np
import pytest
from gpu_cases import DENSE, SCHEDULES, lopsided, program_of
from test_nvrtc import assert_lean

import mlgraph
from mlgraph.api import devices
from mlgraph.core.elements import NUMPY_TYPES
from mlgraph.exec.gpu import nvrtc

CARDS = {75: 40, 80: 108, 90: 132, 120: 170}  # multiprocessors, by compute capability
FORMATS = {
    "f32": ("f32", "exact"),
    "tf32": ("f32", "tf32"),
    "rounded": ("f32", "bf16"),
    "bf16": ("bf16", "exact"),
    "f16": ("f16", "exact"),
}
PRODUCTS = "return gelu(a @ b + 1), b.T @ a.T, (2 * a - 1) @ abs(b), abs(b).T @ abs(a).T"
LAYERS = "y = relu(conv2d(a, b, stride={}, padding=1)); return [y] + grad(sum(y * y), [a, b])"
ATTENTION = "y = attention(a, b, c{}); return [y] + grad(sum(y * y), [a, b, c])"
BIAS = ", c[0, abs(arange(1000) - arange(1000)[:, None]), 0]"
WINDOW = """s = where(abs(arange(1000)[:, None] - arange(1000)) < 300, {}, -inf)
    y = {} @ c; return [y] + grad(sum(y * y), [a, b, c])"""
PROGRAMS = {  # the body, and the shapes of a, b and c
    "large products": (PRODUCTS, (2048, 1024), (1024, 2048)),
    "ragged products": (PRODUCTS, (2047, 1001), (1001, 2043)),
    "middling products": (PRODUCTS, (1000, 200), (200, 520)),
    "small products": (PRODUCTS, (96, 48), (48, 40)),
    "narrow products": (PRODUCTS, (65536, 256), (256, 16)),
    "narrow ragged products": (PRODUCTS, (65537, 99), (99, 27)),
    "convolution": (LAYERS.format(1), (32, 64, 56, 56), (64, 64, 3, 3)),
    "wide convolution": (LAYERS.format(2), (64, 128, 28, 28), (256, 128, 3, 3)),
    "first convolution": (LAYERS.format(2), (16, 3, 224, 224), (32, 3, 7, 7)),
    "attention": (ATTENTION.format(", causal=True"), *[(96, 1024, 64)] * 3),
    "wide attention": (ATTENTION.format(""), *[(32, 1000, 128)] * 3),
    "biased attention": (ATTENTION.format(BIAS), *[(4, 1000, 64)] * 3),
    "capped attention": (WINDOW.format("30 * tanh(a @ b.mT / 240)", "softmax(s)"), *[(48, 1000, 64)] * 3),
    "dropped attention": (WINDOW.format("a @ b.mT / 8", "dropout(softmax(s), 0.1)"), *[(48, 1000, 64)] * 3),
    "decoding": ("return attention(a, b, c)", (9, 1, 64), *[(9, 4096, 64)] * 2),
    "orders": ("return sort(a), argsort(a[:, :100]), top_k(a, 5)[1], softmax(a), layer_norm(a)", (64, 32768)),
    "maps and sums": ("return main(a, b)", *[(260, 1000)] * 2),
    "loops": ("return loops(a, b)", *[(260, 1000)] * 2),
}
QUICK = [("large products", "bf16", 120), ("small products", "tf32", 80), ("small products", "bf16", 75)]
QUICK += [("attention", "bf16", 90)]


@pytest.fixture
def compile_for(monkeypatch):
    def compile_for(architecture, text, arguments, precision="exact"):
        usual, facts = (
            devices.host_target,
            {"gpu_architecture": architecture, "multiprocessors": CARDS[architecture]},
        )
        monkeypatch.setattr(devices, "host_target", lambda device: usual(device)._replace(**facts))
        model = mlgraph.loads(text, "emulator", precision=precision, disable="use-cublas")
        return assert_lean(model.f.emit("cuda", *arguments), f"sm_{architecture}")

    return compile_for


def cases():
    for case in product(PROGRAMS, FORMATS, CARDS):
        name, format_, architecture = case
        is_rounded = FORMATS[format_][1] != "exact"
        if not (is_rounded and (architecture < 80 or name in ("orders", "loops", "decoding"))):
            yield pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)


@pytest.mark.parametrize(("name", "format_", "architecture"), list(cases()))
def test_no_schedule_spills(compile_for, name, format_, architecture):
    (body, *shapes), (dtype, precision) = PROGRAMS[name], FORMATS[format_]
    parameters = ", ".join(f"{x}: {dtype}{list(shape)}" for x, shape in zip("abc", shapes))
    library = program_of(DENSE).replace("f32[R, C]", f"{dtype}[R, C]")
    arguments = [np.zeros(shape, NUMPY_TYPES[dtype]) for shape in shapes]
    ptx = compile_for(architecture, f"{library}\ngraph f({parameters}) {{ {body} }}", arguments, precision)
    if name.endswith(("products", "convolution", "attention")) and (name, format_) != (
        "wide attention",
        "tf32",
    ):
        assert ("mma.sync" in ptx) == (format_ != "f32" and architecture >= 80)


@pytest.mark.parametrize(
    "architecture", [pytest.param(x, marks=[pytest.mark.slow] * (x != 90)) for x in CARDS]
)
def test_no_sparse_product_spills(compile_for, architecture):
    """For `sm_90`, one of these needs the second compilation, which tells ptxas that one block will do."""
    text = f"{SCHEDULES}\ngraph f(a: sparse f32[M, K], x) {{ return sparse_products(a, x) }}"
    compile_for(architecture, text, [lopsided(1100, 1100), np.zeros((1100, 33), np.float32)])


@pytest.mark.parametrize(("bounds", "compilations"), [("64", 2), ("64, 1", 1)])
def test_a_spill_is_compiled_again_only_if_that_can_help(monkeypatch, bounds, compilations):
    def spilling(source, _, options):
        assert "--no-cache" in options  # or ptxas may not run, and so not warn
        sources.append(source)
        return nvrtc.Compiled(b"", "", "Registers are spilled to local memory in function 'map_1', 8 bytes")

    sources, text = [], "void __launch_bounds__({}) map_1() {{}} void __launch_bounds__(64) map_10() {{}}"
    monkeypatch.setattr(nvrtc, "_compile", spilling)
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 0))
    nvrtc.compile_cuda(text.format(bounds), "sm_90")
    assert (len(sources), sources[-1]) == (compilations, text.format("64, 1"))
