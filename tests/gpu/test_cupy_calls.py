"""Programs run on `gpu`, with a stand-in for CuPy and cuBLAS in place of a card."""

import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from commands import mlgraph as command
from gpu_cases import normal

import mlgraph
from mlgraph.api import proof
from mlgraph.core.elements import NUMPY_TYPES
from mlgraph.exec.gpu import hardware
from mlgraph.exec.gpu.emulator import launcher, source
from mlgraph.exec.storage.cache import Cache

real_cupy = pytest.importorskip("cupy")
fakes = pytest.importorskip("fake_cupy")

# The two products are independent, so a graph puts them on two streams.
PROGRAM = """
state total: f32[8, 8] = 0
graph f(x: f32[8, 8]) {
    total := total + x
    return x @ x, transpose(x) @ total
}
graph double(x: f32[8, 8]) { return 2 * x }
"""
PRODUCT = "graph f(a, b) { return transpose(a, [0, 2, 1]) @ b + 1 }"
X = normal(8, 8)


@pytest.fixture
def machine(monkeypatch):
    return fakes.install(monkeypatch)


@pytest.fixture
def cuda(machine):
    return sys.modules["cupy"].cuda


def with_cublas(monkeypatch, machine, **options):
    cublas = fakes.FakeCublas(machine, **options)
    monkeypatch.setattr("mlgraph.exec.gpu.cublas.open_library", lambda name: cublas)
    return cublas


def logged(machine, kind):
    return [detail for each, detail in machine.log if each == kind]


def assert_step(model, number):
    square, product = model.f(X)
    np.testing.assert_allclose(square, X @ X, atol=1e-5)
    np.testing.assert_allclose(product, number * X.T @ X, rtol=1e-5, atol=1e-4)


def test_the_stand_in_has_no_name_that_cupy_lacks(machine):
    def missing(fake, real):
        for name in (each for each in vars(fake) if not each.startswith("_")):
            if not hasattr(real, name):
                yield name
            elif isinstance(part := getattr(fake, name), type | SimpleNamespace) and part is not bytearray:
                yield from missing(part, getattr(real, name))

    assert not list(missing(sys.modules["cupy"], real_cupy))


def test_a_graph_is_captured_on_private_streams_and_launched_on_the_callers(machine, cuda):
    model, mine = mlgraph.loads(PROGRAM, device="gpu"), cuda.Stream()
    mine.use()
    assert_step(model, 1)
    assert set(logged(machine, "launch")) == {mine.ptr}
    machine.log.clear()
    for number in (2, 3, 4):
        assert_step(model, number)
    assert len(set(logged(machine, "launch")) - {mine.ptr}) == 2
    assert logged(machine, "graph") == [mine.ptr] * 3 * len(logged(machine, "capture"))
    assert cuda.get_current_stream() is mine


def test_code_is_loaded_once_on_a_card_and_leaves_no_file(machine, tmp_path, monkeypatch):
    monkeypatch.setenv("MLGRAPH_CACHE_DIR", str(tmp_path))
    for device in ("gpu:0", "gpu:0", "gpu:1"):
        np.testing.assert_array_equal(mlgraph.loads(PROGRAM, device=device).double(X), 2 * X)
    assert logged(machine, "load") == [0, 1]
    assert not list(tmp_path.rglob("*.cubin"))


def test_two_models_do_not_share_a_custom_kernels_variables(machine):
    text = 'kernel k() -> (y: i32) { cuda(grid=1, block=1) "static int calls; y[0] = ++calls;" }\n'
    for _ in range(2):
        mlgraph.loads(text + "graph f() { return k() }", device="gpu").f()
    assert logged(machine, "load") == [0, 0]


def test_a_call_on_another_stream_waits_for_the_last_and_not_for_the_device(machine, cuda):
    model, x = mlgraph.loads(PROGRAM, device="gpu"), mlgraph.to_device(X, "gpu")
    for _ in range(5):
        cuda.Stream().use()
        _, product = model.f(x, keep_on_device=True)
    np.testing.assert_allclose(product.get(), 5 * X.T @ X, rtol=1e-5, atol=1e-4)
    assert not logged(machine, "device wait")


def test_another_threads_default_stream_is_waited_for_with_the_device(machine, cuda):
    model = mlgraph.loads(PROGRAM, device="gpu")

    def call():
        cuda.Stream.ptds.use()
        model.double(X)

    thread = threading.Thread(target=call)
    thread.start()
    thread.join()
    call()
    cuda.Stream().use()
    model.double(X)
    assert logged(machine, "device wait") == [0]


@pytest.mark.parametrize("name", ["gpu", "auto"])
def test_a_gpu_with_no_number_is_the_current_card(machine, cuda, name):
    with cuda.Device(1):
        model, x = mlgraph.loads(PROGRAM, device=name), mlgraph.to_device(X, name)
    for _ in range(3):
        result = model.double(x, keep_on_device=True)
        assert (x.device.id, result.device.id, machine.card) == (1, 1, 0)
    with result.device:
        np.testing.assert_array_equal(result.get(), 2 * X)
    assert set(logged(machine, "load")) == {1}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_array_on_another_card_is_copied_across_with_a_warning(machine, dtype):
    model, x = mlgraph.loads(PROGRAM, device="gpu:0"), mlgraph.to_device(X.astype(dtype), "gpu:1")
    for argument, expected in ((x, X), (x.T, X.T)):
        with pytest.warns(UserWarning, match="'x' is on gpu:1 and the model on gpu:0"):
            np.testing.assert_array_equal(model.double(argument), 2 * expected)
    assert not logged(machine, "get")


def test_bfloat16_stays_on_the_card(machine):
    model = mlgraph.loads("graph typed(x: bf16[N]) { return -x }\ngraph untyped(x) { return -x }", "gpu")
    x = np.array([1.5, -3], NUMPY_TYPES["bf16"])
    resident = mlgraph.to_device(x, "gpu")
    negated = model.typed(resident, keep_on_device=True)
    np.testing.assert_array_equal(model.typed(negated), x, strict=True)
    np.testing.assert_array_equal(model.untyped(negated), np.float32(x), strict=True)
    assert not logged(machine, "get")


def test_the_target_has_the_cards_architecture_and_size(machine, monkeypatch):
    for device, (capability, size) in zip(("gpu:0", "gpu:1"), fakes.CARDS):
        module = mlgraph.loads(PROGRAM, device=device).double.emit("tensor", X)
        assert f"gpu_architecture = #mlg_tensor.int<{capability}>" in module
        assert f"multiprocessors = #mlg_tensor.int<{size}>" in module
    monkeypatch.setenv("MLGRAPH_DEVICE", "gpu:1")
    assert "gpu_architecture=86, multiprocessors=28," in command("doctor").out


def test_a_capture_that_another_thread_breaks_falls_back_to_launches(machine, cuda):
    def wait_for_device():
        with suppress(fakes.CudaError):
            cuda.runtime.deviceSynchronize()

    def in_another_thread():
        thread = threading.Thread(target=wait_for_device)
        thread.start()
        thread.join()

    model, machine.on_launch = mlgraph.loads(PROGRAM, device="gpu"), in_another_thread
    assert_step(model, 1)
    assert_step(model, 2)
    batches = len(logged(machine, "capture"))
    for number in range(3, 8):
        assert_step(model, number)
    assert len(logged(machine, "capture")) == 2 * batches > 0  # at the second use and the fourth
    assert not logged(machine, "graph") and not machine.captures
    assert cuda.get_current_stream() is cuda.Stream.null
    machine.on_launch = lambda: None
    assert_step(model, 8)
    assert len(logged(machine, "graph")) == batches


@pytest.mark.parametrize(("override", "mode"), [(None, 0), ("0", 0), ("1", fakes.PEDANTIC_MATH)])
def test_cublas_keeps_f32_whatever_the_environment_says(machine, monkeypatch, override, mode):
    cublas = with_cublas(monkeypatch, machine)
    if override:
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    model, a, b = mlgraph.loads(PRODUCT, device="gpu"), normal(2, 1024, 256), normal(2, 1024, 384)
    for _ in range(2):
        np.testing.assert_allclose(model.f(a, b), a.mT.astype(np.float64) @ b + 1, atol=1e-3)
    assert cublas.mode == mode
    assert logged(machine, "gemm")[-1] == logged(machine, "capture")[0]


def test_cublas_is_refused_if_it_rounds_all_the_same(machine, monkeypatch):
    with_cublas(monkeypatch, machine, overrides_every_mode=True)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    with pytest.raises(mlgraph.DeviceError, match=r"(?s)NVIDIA_TF32_OVERRIDE makes.*use-cublas"):
        mlgraph.loads(PRODUCT, device="gpu").f(normal(2, 1024, 256), normal(2, 1024, 384))


@pytest.mark.parametrize(("dtype", "precision"), [("f16", "exact"), ("f32", "bf16"), ("f32", "tf32")])
def test_cublas_on_tensor_cores_leaves_exact_products_exact(machine, monkeypatch, dtype, precision):
    cublas = with_cublas(monkeypatch, machine)
    text = f"graph f(a: {dtype}[N, N]) {{ return a @ a.T, sum(cast(a, f32)[:, :, None] * cast(a, f32), 1) }}"
    a = np.random.default_rng(0).integers(-2, 3, (1024, 1024)).astype(np.float32)
    f = mlgraph.loads(text, device="gpu", precision=precision).f
    rounded, exact = f(a.astype(np.float16) if dtype == "f16" else a)
    np.testing.assert_array_equal(rounded, (a @ a.T).astype(rounded.dtype))
    np.testing.assert_array_equal(exact, a @ a)
    if dtype == "f32":
        assert len(logged(machine, "gemm_ex")) == len(logged(machine, "gemm")) == 1
        assert cublas.mode == 0


HALF_PRODUCT = "graph f(x: f16[N, N]) { return x @ x }"
HALVES = np.random.default_rng(0).integers(-2, 3, (32, 32)).astype(np.float16)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("x2.f32 %0, %2, %1", "x2.f32 %0, %1, %2"),  # which only attention uses
        pytest.param("{%4, %5, %6, %7}", "{%4, %6, %5, %7}", marks=pytest.mark.slow),
        pytest.param(".x4.trans.", ".x4.", marks=pytest.mark.slow),
    ],
    ids=["cvt", "mma", "ldmatrix"],
)
def test_tensor_cores_are_proved_once_and_a_card_that_fails_does_without(machine, monkeypatch, right, wrong):
    def run():
        f = mlgraph.loads(HALF_PRODUCT, device="gpu").f
        machine.log.clear()
        np.testing.assert_array_equal(f(HALVES), HALVES @ HALVES)
        return len(logged(machine, "launch")), "mma.sync" in f.emit("cuda", HALVES)

    def misread(cuda):
        """As if the hardware meant something else by an instruction."""
        return source.translation_unit(cuda.replace(right, wrong))

    launches, uses_tensor_cores = run()
    assert launches > 1 and uses_tensor_cores
    assert run() == (1, True)

    proof.is_proved.cache_clear()  # a new process, on a warm cache
    hardware._shared_kernels.cache_clear()
    monkeypatch.setattr(launcher, "translation_unit", misread)
    with pytest.warns(UserWarning, match="known product in f16 gave a wrong answer.*plain schedules"):
        assert run() == (launches, False)
    assert run() == (1, False)


def test_a_card_that_runs_nothing_is_no_verdict_on_its_tensor_cores(machine, monkeypatch, recwarn):
    def no_nvrtc(*_):
        raise mlgraph.DeviceError("NVRTC is missing")

    monkeypatch.setattr(hardware, "module_for", no_nvrtc)
    for device, message in ("gpu:7", "there is no gpu:7"), ("gpu", "NVRTC is missing"):
        f = mlgraph.loads(HALF_PRODUCT, device=device).f
        with pytest.raises(mlgraph.DeviceError, match=message):
            f(HALVES)
        assert "mma.sync" in f.emit("cuda", HALVES)
    assert not recwarn


def test_a_timed_action_follows_a_delay(machine):
    gpu = hardware.CupyGpu(0, Cache())
    with gpu.session():
        assert gpu.timed(lambda: machine.log.append(("action", 0)))() == 0.002
    assert [kind for kind, _ in machine.log] == ["delay", "action"]


def test_the_devices_errors_become_ours_and_no_others_do(machine):
    def fail():
        raise error

    with pytest.raises(mlgraph.DeviceError, match="no gpu:2: CUDA finds 2"):
        mlgraph.loads(PROGRAM, device="gpu:2").double(X)
    model, machine.on_launch = mlgraph.loads(PROGRAM, device="gpu"), fail
    error = fakes.CudaError(fakes.ILLEGAL_ADDRESS)
    with pytest.raises(mlgraph.DeviceError, match=r"(?s)IllegalAddress.*emulator"):
        model.double(X)
    error = RecursionError("of a handler")
    with pytest.raises(RecursionError, match="of a handler"):
        model.double(X)


def test_cusolver_is_called_as_its_headers_say_and_never_captured(machine, monkeypatch):
    from fake_solvers import FakeCusolver, SolvingCublas

    text = "graph f(s, t) { return cholesky(s), solve(s, t[:9]), qr(t)[0], eigh(s)[0], abs(svd(t)[2]) }"
    t = np.random.default_rng(0).normal(size=(11, 9))
    s, la = np.stack([t.T @ t, np.eye(9) + 1]), np.linalg
    right = la.cholesky(s), la.solve(s, t[:9]), la.qr(t)[0], la.eigh(s)[0], abs(la.svd(t)[2])
    monkeypatch.setattr("mlgraph.exec.gpu.cublas.open_library", lambda name: SolvingCublas(machine))
    for work in (100, 1 << 20):  # the second is more than the plan has room for
        solver = FakeCusolver(machine, work)
        monkeypatch.setattr("mlgraph.exec.gpu.cusolver.open_library", lambda name, solver=solver: solver)
        graph = mlgraph.loads(text, device="gpu").f
        for _ in range(2):
            for ours, theirs in zip(graph(s, t), right, strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-11)
    assert not logged(machine, "graph")
