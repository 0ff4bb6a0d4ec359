"""Faults planted in generated and custom kernels, each of which the emulator must catch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gpu_cases import assert_agree, normal
from numpy.testing import assert_array_equal

import mlgraph
from mlgraph.core.plan import Kernel
from mlgraph.exec.gpu.emulator import Emulator, launcher, source
from mlgraph.exec.gpu.interface import GraphNode, Span
from mlgraph.exec.storage.cache import Cache

FAULTS = {  # name: (the body, what the error must say)
    "one_past_the_end": ("if (i <= 33) y[i] = 1;", "writes outside its result 'y'"),
    "before_the_start": ("y[i - 1] = 1; return;", "outside its result 'y'"),
    "far_away": ("y[i + 5000000] = 1;", "outside its result 'y'"),
    "reads_too_far": ("if (i < 33) y[i] = x[i + 64];", "outside its input 'x'"),
    "null": ("*(volatile float *)0 = 1;", "outside its buffers"),
    "half_at_the_barrier": ("if (i < 32) __syncthreads();", "diverges at a barrier"),
    "two_barriers": ("if (i % 2) __syncthreads(); else __syncthreads();", "diverges at a barrier"),
    "half_at_a_shuffle": ("if (i % 2) __shfl_down_sync(~0u, 1, 1); __syncthreads();", "diverges in a warp"),
    "too_much_shared": ("__shared__ float a[8000], b[8000]; a[i] = b[i];", "48 KiB"),
    "traps": ("if (i == 40) __trap();", r"traps.*thread \(40, 0, 0\)"),
}
SOUND = '''
kernel total(x: f32[R, C]) -> (y: f32[R], count: i32[R], fresh: f32[2]) {
    cuda(grid=[1, R], block=[32, 2]) """
        __shared__ float sums[2], unset;  // no __shared__ here is ever read before a barrier;
        float sum = 0;
        for (int i = threadIdx.y * 32 + threadIdx.x; i < C; i += 64) sum += fabs(x[blockIdx.y * C + i]);
        for (int n = 16; n; n /= 2) sum += __shfl_down_sync(0xffffffff, sum, n);
        if (threadIdx.x == 0) sums[threadIdx.y] = sum;
        count[blockIdx.y] = __syncthreads_count(threadIdx.x < 3)
            + __popc(__ballot_sync(~0u, threadIdx.x % 2));
        y[blockIdx.y] = sums[0] + sums[1];
        fresh[0] = unset;
    """
}
graph f(x) { return total(x) }
'''


def faulty_program():
    kernels = [
        f"kernel {name}(x: f32[N]) -> (y: f32[N]) "
        f'{{ cuda(grid=1, block=64) """int i = threadIdx.x; {body}""" }}'
        for name, (body, _) in FAULTS.items()
    ]
    choices = " else ".join(f"if which == {n} {{ x = {name}(x) }}" for n, name in enumerate(FAULTS))
    return "\n".join(
        [
            *kernels,
            "state calls = 0",
            f"graph f(x, which: i64) {{ calls := calls + 1; x = x + calls; {choices}; return x }}",
        ]
    )


@pytest.fixture(scope="module")
def faulty():
    return mlgraph.loads(faulty_program(), device="emulator")


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_custom_kernel_is_named_and_the_process_lives(faulty, name):
    number, x, before = list(FAULTS).index(name), np.zeros(33, np.float32), faulty.state["calls"]
    with pytest.raises(mlgraph.RunError, match=f"kernel {name} .*{FAULTS[name][1]}") as caught:
        faulty.f(x, number)
    assert caught.value.place.line == number + 1
    faulty.f(x, -1)
    assert faulty.state["calls"] == before + 1


def test_a_sound_custom_kernel_runs_and_unset_memory_is_poisoned():
    x = normal(3, 200)
    total, count, fresh = mlgraph.loads(SOUND, device="emulator").f(x)
    assert_agree([total], [np.abs(x).sum(1)])
    assert_array_equal(count, [6 + 16] * 3)
    assert np.isnan(fresh).all()  # shared memory, and a result that was never written


@pytest.mark.parametrize(
    ("text", "shape"),
    [("graph f(x) { return [sum(x, 1)] }", (2, 2000)), ("graph f(x) { return [x.T + 1] }", (32, 32)),
     ("graph f(x) { return [x @ x] }", (40, 40))],
    ids=["rows", "transpose", "product"],
)  # fmt: skip
@pytest.mark.parametrize("order", ["", "reverse"])
def test_a_missing_barrier_gives_a_wrong_result(monkeypatch, text, shape, order):
    def without_barriers(cuda):
        assert "__syncthreads();" in cuda
        return source.translation_unit(cuda.replace("__syncthreads();", ""))

    monkeypatch.setattr(launcher, "translation_unit", without_barriers)
    monkeypatch.setenv("MLGRAPH_EMULATOR", order)
    results, expected = (
        mlgraph.loads(text, device=each).f(normal(*shape)) for each in ("emulator", "reference")
    )
    if "sum" in text and order:  # the leader runs last and finds every part in place, hence the two orders
        assert_agree(results, expected)
    else:
        assert np.isnan(results[0]).any()


def test_launches_are_checked():
    gpu = Emulator(Cache())
    module = gpu.load(
        'typedef float f32;\nextern "C" __global__ void __launch_bounds__(64) k(f32 *x) {\n}', []
    )
    kernel, span = Kernel("k", "gpu", "map", (1, 1, 1), (64, 1, 1), (0,), 0, 0), Span(256, 4, "f32")
    gpu.prepare(module, kernel, [span])
    for changed, buffer, words in (
        (kernel._replace(grid=(1, 65_536, 1)), span, "limits"),
        (kernel._replace(grid=(0, 1, 1)), span, "limits"),
        (kernel._replace(block=(128, 1, 1)), span, "at most 64"),
        (kernel, span._replace(dtype="f64"), "f64"),
        (kernel, span._replace(address=260), "aligned"),
    ):
        with pytest.raises(mlgraph.DeviceError, match=words):
            gpu.prepare(module, changed, [buffer])


def test_a_capture_refuses_what_cupy_refuses():
    gpu = Emulator(Cache())
    for action in (gpu.synchronize, lambda: gpu.empty("u8", (1,))):
        with gpu.session(), pytest.raises(mlgraph.DeviceError, match="captures"):
            gpu.capture([action], [GraphNode(0, ())])


def sanitized(script):
    library = subprocess.run(
        ["c++", "-print-file-name=libasan.so"], capture_output=True, text=True
    ).stdout.strip()
    if not Path(library).is_absolute():
        pytest.skip("the C++ compiler has no AddressSanitizer")
    variables = {"LD_PRELOAD": library, "ASAN_OPTIONS": "detect_leaks=0", "MLGRAPH_EMULATOR": "sanitize"}
    return subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | variables,
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
    )


def test_each_schedule_is_clean_under_the_sanitizers():
    done = sanitized("""if True:
        from gpu_cases import *
        text = program_of([*DENSE, "loops"])
        text += "\\ngraph f(x, y, a) { return main(x, y) + [sort(x)] + sparse_products(a, x) }"
        arguments = normal(33, 1004), normal(33, 1004, seed=1), lopsided(1100, 33)
        ours, right = (mlgraph.loads(text, device=each).f for each in ("emulator", "reference"))
        assert_agree(ours(*arguments), right(*arguments))
        print(*{kernel["kind"] for kernel in ours.explain(*arguments).to_dict()["kernels"]})
    """)
    assert done.returncode == 0, done.stderr[-3000:]
    assert set(done.stdout.split()) >= {
        "map",
        "transpose",
        "rows",
        "columns",
        "scan",
        "scatter",
        "product",
        "sparse",
    }


@pytest.mark.parametrize(
    ("right", "wrong", "report"),
    [("< 10001)", "< 10002)", "heap-buffer-overflow"), ("&mlg_0[", "&mlg_0[1 + ", "misaligned address")],
    ids=["overrun", "misaligned load"],
)
def test_the_sanitizers_catch_a_planted_fault(right, wrong, report):
    done = sanitized(f"""if True:
        import mlgraph, numpy
        from mlgraph.exec.gpu.emulator import launcher, source
        launcher.translation_unit = lambda cuda: source.translation_unit(cuda.replace({right!r}, {wrong!r}))
        mlgraph.loads("graph f(x) {{ return x + 1 }}", device="emulator").f(numpy.ones(40_004, "f"))
    """)
    assert done.returncode != 0
    assert report in done.stderr


ARM_HOST = r"""
#include <stdio.h>
void run_reduce_0(mlg_machine *, void **);
static _Alignas(16) float x[3 * 2000], y[3 * 2000];
int main(void) {
    for (int i = 0; i < 3 * 2000; i++) x[i] = i %% 7;
    void *buffers[] = {x, y};
    Launch launch = {{%d, 1, 1}, {%d, 1, 1}, 0, 2, buffers};
    int outcome = mlg_emulate(run_reduce_0, &launch);
    fwrite(y, sizeof y, 1, stdout);
    launch.extents = (Extent[]){{sizeof x, 0}, {64, 1}}; /* now the result is too short */
    return outcome != DONE || mlg_emulate(run_reduce_0, &launch) != BAD_ADDRESS;
}
"""


@pytest.mark.skipif(
    not all(map(shutil.which, ("aarch64-linux-gnu-g++", "qemu-aarch64"))),
    reason="needs an Arm cross-compiler and QEMU",
)
def test_the_emulator_runs_on_arm(tmp_path):
    text, x = "graph f(x) { return softmax(x) }", (np.arange(6000, dtype=np.float32) % 7).reshape(3, 2000)
    f = mlgraph.loads(text, device="emulator").f
    (kernel,) = f.explain(x).to_dict()["kernels"]
    (tmp_path / "kernel.cpp").write_text(source.translation_unit(f.emit("cuda", x)))
    (tmp_path / "host.c").write_text(
        source.scheduler_source() + ARM_HOST % (kernel["grid"][0], kernel["block"][0])
    )
    for command in (
        ["aarch64-linux-gnu-g++", *launcher.KERNEL_FLAGS, "-c", "kernel.cpp"],
        [
            "aarch64-linux-gnu-gcc",
            *launcher.SCHEDULER_FLAGS,
            "-static",
            "host.c",
            "kernel.o",
            "-lm",
            "-o",
            "host",
        ],
    ):
        subprocess.run(command, cwd=tmp_path, check=True)
    done = subprocess.run(["qemu-aarch64", tmp_path / "host"], check=True, capture_output=True)
    assert_agree(
        [np.frombuffer(done.stdout, np.float32).reshape(x.shape)],
        [mlgraph.loads(text, device="reference").f(x)],
    )
