"""Run-time sizes on a GPU: the values, how much work is done, what is copied, and one graph for all sizes."""

import ctypes
import re

import numpy as np
import pytest
from gpu_cases import assert_agree, normal, pytest_generate_tests  # noqa: F401
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph
from mlgraph.core.elements import NUMPY_TYPES, widened
from mlgraph.exec.gpu.emulator import Emulator, launcher

ROWS = "x: f32[B, T, 32]"
LAYER = "y = tanh(x @ w); return y, grad(sum(y), w)"
ATTENTION = "y = attention(q, k, v); return [y] + grad(sum(cast(y, f32) ** 2), [q, k, v])"
PROGRAMS = {  # the parameters, the body, the bounds, and a schedule that it must reach
    "map": (ROWS, "return tanh(x) + 1, x[:, :, :3] * 2", {"B": 32, "T": 40}, "map"),
    "transpose": ("x: f32[B, T]", "return [softmax(x).T + 1]", {"B": 256, "T": 256}, "transpose"),
    "rows": ("x: f32[B, T]", "return softmax(x), argmax(x * x, 1)", {"B": 16, "T": 1024}, "rows"),
    "columns": (ROWS, "return sum(x * x, [0, 1]), max(x, axis=1)", {"B": 16, "T": 64}, "columns"),
    "scan": (ROWS, "return [cumsum(x, 1)]", {"B": 16, "T": 32}, "scan"),
    "scatter": (
        ROWS,
        "y = zeros([32, 32]); y[argmax(x, -1)] += x; return [y]",
        {"B": 8, "T": 32},
        "unordered scatter",
    ),
    "product": (f"{ROWS}, w: f32[32, 32]", LAYER, {"B": 8, "T": 256}, "product"),
    "product of halves": (
        "x: bf16[B, T, 16], y: bf16[B, T, 16]",
        "return [x.mT @ y]",
        {"B": 8, "T": 256},
        "product on tensor cores",
    ),
    "convolution": (
        "x: f32[B, 4, 8, 8], w: f32[8, 4, 3, 3]",
        "y = conv2d(x, w, padding=1); return [y] + grad(sum(y * y), [x, w])",
        {"B": 32},
        "product",
    ),
    "loop": (
        "x: f32[B, 2]",
        "for t in range(9) { x = tanh(x[:, ::-1] + t) }; return [x]",
        {"B": 512},
        "loop",
    ),
    "loop in blocks": (
        "x: f32[B, 200]",
        "for t in range(4) { x = softmax(x + x[:, ::-1]) }; return [x]",
        {"B": 16},
        "loop in blocks",
    ),
    "attention": (
        "q: f32[B, T, 16], k: f32[B, T, 16], v: f32[B, T, 16]",
        ATTENTION,
        {"B": 8, "T": 256},
        "attention",
    ),
    "attention of halves": (
        "x: f16[B, T, 16], w: f16[16, 48]",
        f"h = x @ (w / 4); q, k, v = h[..., :16], h[..., 16:32], h[..., 32:]; {ATTENTION}",
        {"B": 8, "T": 512},
        "attention",
    ),
}
SAMPLED = [  # the largest waits for `--all`
    pytest.param(name, marks=pytest.mark.share(0 if name == "attention of halves" else 1 / 3))
    for name in PROGRAMS
]
STEP = """
state w = full([16, 16], 0.1)
graph step(x: f32[B, T, 16]) {
    h = tanh(x @ w)
    sgd([w], grad(sum(h * h), [w]), lr=0.01)
    return h, sum(h)
}
"""
STEP_BOUNDS = {"B": 8, "T": 50}
STEP_SIZES = [(3, 5), (8, 50), (1, 1), (2, 49), (7, 2)]


def arguments_for(parameters, sizes):
    types = enumerate(re.findall(r"(\w+)\[(.*?)\]", parameters))
    return [
        normal(*(int(sizes.get(each, each)) for each in shape.split(", ")), seed=n).astype(NUMPY_TYPES[dtype])
        for n, (dtype, shape) in types
    ]


def assert_close(results, expected, dtype):
    for result, right in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (right.dtype, right.shape)
        error = (1e-4 if dtype == np.float32 else 2e-2) * np.abs(widened(right)).max(initial=0)
        assert_allclose(widened(result), widened(right), rtol=0, atol=error)


def load(name, device, **options):
    parameters, body, bounds, _ = PROGRAMS[name]
    text = f"graph f({parameters}) {{ {body} }}"
    return mlgraph.loads(text, device, bounds={} if device == "reference" else bounds, **options).f


@pytest.fixture
def work_of(monkeypatch):
    """Counts a call's loads and stores, but for those of the sizes, which every thread reads."""
    translated, start, counts = launcher.translation_unit, launcher.Module.__init__, []

    def counting(cuda):
        accesses = re.sub(r"(?m)^ +(?=.*\bmlg_\d+(\[(?!0\])| \+ ).*;$)", "mlg_work++; ", cuda)
        return f"long mlg_work;\n{translated(accesses)}"

    def watched(module, *arguments):
        start(module, *arguments)
        counts.append(ctypes.c_long.in_dll(module._library, "mlg_work"))

    def work_of(function, *arguments):
        for count in counts:
            count.value = 0
        function(*arguments)
        return sum(count.value for count in counts)

    monkeypatch.setattr(launcher, "translation_unit", counting)
    monkeypatch.setattr(launcher.Module, "__init__", watched)
    return work_of


@pytest.fixture
def requests(monkeypatch):
    """The arguments of what the runtime asks of the emulator."""
    seen = {"prepare": [], "capture": [], "copy": []}

    def watch(name):
        method = getattr(Emulator, name)
        monkeypatch.setattr(Emulator, name, lambda self, *x: seen[name].append(x) or method(self, *x))

    for name in seen:
        watch(name)
    return seen


@pytest.mark.parametrize("name", SAMPLED)
def test_each_schedule_agrees_with_the_static_program(gpu, name):
    parameters, _, bounds, schedule = PROGRAMS[name]
    f, static = load(name, gpu), load(name, "reference")
    full = arguments_for(parameters, bounds)
    f(*(np.full_like(each, np.nan) for each in full))  # so that stale padding is NaN
    for sizes in ({name: bound // 2 + 1 for name, bound in bounds.items()}, dict.fromkeys(bounds, 3)):
        arguments = arguments_for(parameters, sizes)
        assert_close(f(*arguments), static(*arguments), full[0].dtype)
    assert schedule in {kernel["kind"] for kernel in f.explain(*full).to_dict()["kernels"]}


@pytest.mark.parametrize("name", SAMPLED)
def test_an_eighth_of_a_size_takes_under_a_quarter_of_the_work(work_of, name):
    parameters, _, bounds, _ = PROGRAMS[name]
    f = load(name, "emulator")
    whole = work_of(f, *arguments_for(parameters, bounds))
    for size, bound in bounds.items():
        part = work_of(f, *arguments_for(parameters, bounds | {size: bound // 8}))
        assert 0 < part < whole / 4, size


@pytest.mark.parametrize(("name", "precision"), [("attention of halves", "exact"), ("attention", "bf16")])
def test_attention_and_its_gradient_stay_on_tensor_cores(name, precision):
    arguments = arguments_for(PROGRAMS[name][0], {"B": 2, "T": 3})
    kernels = load(name, "emulator", precision=precision).emit("cuda", *arguments).split("__global__")
    assert ["mma.sync" in each for each in kernels if re.match(r".*\) attention", each)] == [True] * 3


def test_a_large_product_stays_ours_only_if_it_has_run_time_sizes():
    text = """graph f(x: f32[B, 1024], w: f32[1024, 1024]) {
        h = x
        for i in range(50) { h = tanh(h @ w) }
        return h, x.T @ x, w @ w
    }"""
    f = mlgraph.loads(text, "emulator", bounds={"B": 1024}).f
    facts = f.explain(normal(3, 1024), normal(1024, 1024)).to_dict()
    assert [each["kind"] for each in facts["kernels"]].count("cublas") == 1
    assert [each["line"] for each in facts["unfused"] if "cuBLAS" in each["why"]] == [3, 4]


@pytest.mark.parametrize("keep_on_device", [False, True])
def test_results_have_their_true_shapes(gpu, keep_on_device):
    ours, static = mlgraph.loads(STEP, gpu, bounds=STEP_BOUNDS), mlgraph.loads(STEP, "reference")
    for sizes in [*STEP_SIZES[:3], (0, 4), (4, 0)]:
        x = normal(*sizes, 16)
        results = ours.step(mlgraph.to_device(x, gpu) if keep_on_device else x, keep_on_device=keep_on_device)
        assert_agree([each.get() for each in results] if keep_on_device else results, static.step(x))


def test_a_size_that_depends_on_data_is_found_anew_in_each_call(gpu):
    f = mlgraph.loads("graph f(x: f32[100]) { return x[x > 0] }", gpu).f
    for seed in range(4):
        x = normal(100, seed=seed)
        assert_array_equal(f(mlgraph.to_device(x, gpu), keep_on_device=True).get(), x[x > 0])


@pytest.mark.parametrize("keep_on_device", [False, True])
@pytest.mark.parametrize("is_resident", [False, True])
def test_one_graph_serves_every_size(requests, is_resident, keep_on_device):
    step, memory = mlgraph.loads(STEP, "emulator", bounds=STEP_BOUNDS).step, normal(8 * 50, 16)
    memory = mlgraph.to_device(memory, "emulator") if is_resident else memory
    counts = []
    for batch, length in STEP_SIZES:
        step(memory[: batch * length].reshape(batch, length, 16), keep_on_device=keep_on_device)
        counts.append((len(requests["prepare"]), len(requests["capture"])))
    assert set(counts[1:]) == {(counts[0][0], 1)}


@pytest.mark.parametrize("keep_on_device", [False, True])
def test_only_true_bytes_are_copied(requests, keep_on_device):
    step, x = mlgraph.loads(STEP, "emulator", bounds=STEP_BOUNDS).step, normal(3, 5, 16)
    step(x)
    requests["copy"].clear()
    step(x, keep_on_device=keep_on_device)
    assert [size for _, _, size in requests["copy"] if size > 16] == [x.nbytes] * 2
