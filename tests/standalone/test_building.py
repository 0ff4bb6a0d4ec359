"""An export builds anywhere, shares nothing, and is clean under the sanitizers."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from standalone.programs import FIT, WARNINGS, export, numbers, run, shell, write_main
from standalone.twins import twinned

import mlgraph
from mlgraph.exec.host import core_count

ROOT = Path(__file__).parents[2]

# Products, a convolution, a sort, a transform, a solve, halves, draws, loops, a branch, a check and Adam.
SAMPLE = """state w = random_normal([48, 48]) / 7
state taps = random_normal([4, 1, 3, 3]) / 3
graph main(x: f32[B <= 200, 48], rounds: i64) {
    h = x + 0.1 * random_normal([B, 48])
    for t in range(rounds) { h = tanh(h @ w) }
    image = max_pool2d(conv2d((w @ w.T)[None, None], taps, padding=1), 2)
    loss = mean(h * h) + mean(abs(rfft(image))) + mean(solve(w[:12, :12] + 4 * eye(12), w[0, :12]))
    adam([w, taps], grad(loss, [w, taps]), lr=0.01)
    assert rounds > 0, "no rounds"
    size = sum(exp(cast(sort(w[1])[:9], f16)), dtype=f32)
    while size > 1 { size /= 2 }
    return loss + (size if rounds > 2 else -size)
}"""
TRAIN = r"""
#include <pthread.h>
static void *train(void *losses) {
    float *x = (float *)malloc(150 * 48 * sizeof *x);
    for (int i = 0; i < 150 * 48; i++) x[i] = i % 7 - 3;
    fit_model *model = fit_create("out/fit.bin", 2);
    for (int64_t rounds = 3; rounds >= 0; rounds--)
        OK(fit_main(model, 150, x, &rounds, (float *)losses + rounds) != !rounds);
    fit_destroy(model);
    free(x);
    return 0;
}"""
ON_TWO_THREADS = r"""
    float losses[2][4] = {{0}, {0}};
    pthread_t other;
    OK(pthread_create(&other, 0, train, losses[1]));
    train(losses[0]);
    OK(pthread_join(other, 0) || memcmp(losses[0], losses[1], sizeof losses[0]));
    SHOW(losses[0] + 1, 3);"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_trains_as_the_reference(line):
    model, x = mlgraph.loads(SAMPLE, "reference"), np.arange(150 * 48).reshape(150, 48) % 7 - 3
    assert_allclose(numbers(line)[::-1], [model.main(x, rounds) for rounds in (3, 2, 1)], rtol=2e-3)


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        ("cc", "-fsanitize=address,undefined -fno-sanitize-recover=all"),
        ("cc", "-fsanitize=thread"),
        ("clang", "-std=c11 -fsanitize=undefined -fsanitize-trap=undefined"),
        pytest.param("cc", "-O0", marks=pytest.mark.slow),
        pytest.param("cc", "-O3 -march=native", marks=pytest.mark.slow),
        pytest.param("clang", "-march=native -fopenmp-simd -DMLG_OPENMP_SIMD", marks=pytest.mark.slow),
    ],
)
def test_two_models_train_on_two_threads(compiler, flags):
    export(SAMPLE)
    (line,) = run(ON_TWO_THREADS, before=TRAIN, compiler=compiler, flags=flags.split())
    assert_trains_as_the_reference(line)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aarch64-linux-gnu-gcc", "clang --target=aarch64-linux-gnu"])
def test_arm_under_qemu(compiler):
    export(SAMPLE)
    write_main(ON_TWO_THREADS, before=TRAIN)
    shell(*compiler.split(), "-O2", *WARNINGS, "-static", "main.c", "out/fit.c", "-lm", "-pthread")
    assert_trains_as_the_reference(shell("qemu-aarch64", "./a.out"))


def symbols_of(path):
    """For each, its letter and its section."""
    rows = (line.split("|") for line in shell("nm", "--format=sysv", path).splitlines() if "|" in line)
    return {name.strip(): (letter.strip(), section.strip()) for name, _, letter, *_, section in rows}


def test_its_symbols_are_prefixed_or_static_and_nothing_is_global_state():
    export(FIT, "step predict B=2")
    shell("cc", "-O2", "-c", "out/fit.c")
    symbols = symbols_of("fit.o")
    public = {name for name, (letter, _) in symbols.items() if letter.isupper() and letter != "U"}
    assert public == {f"fit_{x}" for x in ("create", "destroy", "error", "state", "save", "step", "predict")}
    written = {
        x: section for x, (_, section) in symbols.items() if re.match(r"\.t?(bss|data)(?!\.rel\.ro)", section)
    }
    assert written == {"mlg_create_error": ".tbss"}  # each thread's own


def test_without_threads_it_needs_only_standard_c():
    export(FIT, "step B=2")
    body = "float x[] = {1, 0, 0, 1}, y[] = {2, 4}, loss;\nOK(fit_step(model, x, y, &loss) || loss != 10);"
    assert run(body, flags=["-DMLG_NO_THREADS", "-std=c99"]) == []
    shell("cc", "-O2", "-c", "-DMLG_NO_THREADS", "-fno-stack-protector", "-U_FORTIFY_SOURCE", "out/fit.c")
    needed = {name for name, (letter, _) in symbols_of("fit.o").items() if letter == "U" and name[0] != "_"}
    standard = r"mem(cpy|cmp|set|move)|str(cmp|error)|v?snprintf|calloc|free|rename|remove"
    assert {
        x for x in needed if not re.fullmatch(f"{standard}|f(open|close|read|write|getc|flush|error)", x)
    } == set()


def test_no_call_allocates_or_starts_a_thread_and_a_forked_child_can_go_on():
    export("state w = ones([600, 600])\ngraph main(x: f32[B <= 9]) { w := w @ w / 600; return w[0, 0] * x }")
    counters = r"""
        #include <sys/wait.h>
        #include <unistd.h>
        static int allocations;
        void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t);
        void *malloc(size_t bytes) { return allocations++, __libc_malloc(bytes); }
        void *calloc(size_t count, size_t bytes) { return allocations++, __libc_calloc(count, bytes); }"""
    body = r"""
        float x[] = {2, 3}, y[2];
        volatile int *count = &allocations;
        int before = *count, status;
        OK(!before || fit_main(model, 2, x, y) || !fit_main(model, 10, x, y) || *count != before);
        usleep(20000); /* until the worker sleeps */
        if (!fork()) {
            for (int i = 0; i < 3; i++) OK(fit_main(model, 2, x, y) || y[1] != 3);
            fit_destroy(model);
            return 0;
        }
        OK(wait(&status) < 0 || status);"""
    assert run(body, before=counters) == []


def test_threads_that_share_a_model_are_all_served():
    export("state n = 0\ngraph main() { n := n + 1; return n }")
    count = r"""
        #include <pthread.h>
        static int is_done;
        static void *count(void *model) {
            while (!__atomic_load_n(&is_done, __ATOMIC_RELAXED)) OK(fit_main((fit_model *)model, NULL));
            return 0;
        }"""
    body = r"""
        pthread_t other;
        int64_t last = 0, n;
        OK(pthread_create(&other, 0, count, model));
        for (int i = 0; i < 2000; i++, last = n) OK(fit_main(model, &n) || n <= last);
        __atomic_store_n(&is_done, 1, __ATOMIC_RELAXED);
        OK(pthread_join(other, 0));"""
    assert run(body, before=count, flags=["-fsanitize=thread"]) == []


def test_by_default_there_is_a_thread_for_each_core_that_the_process_may_use():
    export(FIT, "step B=1")
    body = r"""
        fit_model *model = fit_create("out/fit.bin", 0);
        char line[200];
        FILE *status = fopen("/proc/self/status", "r");
        while (fgets(line, sizeof line, status)) if (!strncmp(line, "Threads:", 8)) puts(line + 8);
        fit_destroy(model);"""
    assert int(run(body, creates=False)[0]) >= min(core_count(), 2)
    assert int(shell("taskset", "-c", str(min(os.sched_getaffinity(0))), "./a.out")) == 1


def test_the_elementary_functions_overflow_no_integer():
    """clang has no pragma for -fwrapv."""
    text = "graph f(x) { return exp(x), log(x), tanh(x), expm1(x) }"
    with twinned("clang-sanitized") as counts:
        for dtype in "fd":
            x = np.array([-np.inf, -1e30, -700, -1, 1e-40, 700, 1e30, np.inf, np.nan], dtype)
            assert_allclose(mlgraph.loads(text, "cpu").f(x)[2], np.tanh(x), atol=1e-6)
    assert counts == {"cpu": 2}


def test_cpp_includes_the_header_and_two_exports_link_together():
    export(FIT, "step B=1")
    export(FIT.replace("0.25", "0.125"), "step B=1", name="slow")
    body = r"""
        slow_model *slow = slow_create("out/slow.bin", 2);
        float x[] = {1, 0}, y = 2;
        OK(fit_step(model, x, &y, NULL) || slow_step(slow, x, &y, NULL));
        printf("%g %g", *(float *)fit_state(model, "w", NULL), *(float *)slow_state(slow, "w", NULL));
        slow_destroy(slow);"""
    write_main(body, ["fit", "slow"])
    shell("cc", "-O2", "-c", "out/fit.c", "out/slow.c")
    shell("c++", *WARNINGS, "-pedantic", "main.c", "fit.o", "slow.o", "-pthread")
    assert shell("./a.out") == "1 0.5"


def test_fast_math_is_refused():
    export(FIT, "step B=1")
    done = subprocess.run(["cc", "-ffast-math", "-c", "out/fit.c"], capture_output=True, text=True)
    assert done.returncode and "without -ffast-math" in done.stderr


def test_the_vector_width_is_an_option_with_a_portable_default():
    export(SAMPLE)
    usual = Path("out/fit.c").read_text()
    assert "lapack" not in usual.lower() and "-march" not in Path("out/fit.h").read_text()
    export(SAMPLE, "--vector-width 512")
    assert Path("out/fit.c").read_text() != usual and "-march=x86-64-v4" in Path("out/fit.h").read_text()


@pytest.mark.parametrize("build", ["native", "plain"])
def test_exported_for_this_processor_it_gives_the_cpus_bits(build):
    """With SciPy's own LAPACK. The twin compares the bits."""
    text = "graph f(a, b) { return solve(a, b), eigh(a + a.T)[0], softmax(sqrt(abs(a @ a))) }"
    a = np.random.default_rng(0).standard_normal((200, 200))
    with twinned(build) as counts:
        solved, *_ = mlgraph.loads(text, "cpu").f(a, a[0])
    assert counts == {"cpu": 1}
    assert_allclose(a @ solved, a[0], atol=1e-9)


def test_lapack_is_linked_only_if_it_is_asked_for():
    text = "graph main(a: f32[100, 100]) { return cholesky(a) }"
    for words in ("", "--lapack"):
        export(text, words)
        assert ("spotrf_" in Path("out/fit.c").read_text()) == bool(words)
        assert ("-lopenblas" in Path("out/fit.h").read_text()) == bool(words)


def test_the_example_swings_the_pendulum_up():
    """By the commands at its top."""
    shutil.copytree(ROOT / "examples", "examples")
    commands = Path("examples/c/simulator.c").read_text().split("\n\n")[1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    printed = shell("bash", "-ec", commands, env=os.environ | {"PATH": path, "MLGRAPH_DEVICE": "cpu"})
    first, *_, last = map(int, re.findall(r"(\d+) degrees", printed))
    assert first > 170 and last < 3


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_builds_two_exports_into_one_program():
    export(SAMPLE, device="gpu")
    export(FIT, "step B=1", "gpu", name="small")
    write_main("small_destroy(NULL);", ["fit", "small"])
    command = re.search(r"nvcc .* main.c", Path("out/fit.h").read_text())[0].split()
    strict = "--Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror"
    shell(*command, *strict, "out/fit.cu", "out/small.cu")
    public = {
        x for x, (letter, _) in symbols_of("a.out").items() if letter == "T" and re.search("mlg|fit", x)
    }
    assert public == {f"fit_{each}" for each in ("create", "destroy", "error", "state", "save", "main")}


def test_tensor_cores_need_a_card_that_has_proved_them(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    text = "graph main(a: f16[256, 256]) { return a @ a }"
    for device in ("gpu", "emulator"):
        export(text, device=device)
        assert ("mma.sync" in Path("out/fit.cu").read_text()) == (device == "emulator")


def test_a_fault_of_the_gpu_is_an_error_wherever_it_comes():
    export(FIT, "step B=2", "emulator")
    body = r"""
        fit_model *model = fit_create("out/fit.bin", 1);
        float x[] = {1, 0, 0, 1}, y[] = {2, 4}, loss = 0;
        if (!model) puts(fit_error(NULL));
        else if (!fit_step(model, x, y, &loss)) printf("%g\n", loss);
        else { puts(fit_error(model)); OK(!fit_step(model, x, y, &loss) || !fit_save(model, "lost.bin")); }
        fit_destroy(model);"""
    assert run(body, "emulator", creates=False) == ["10"]
    outcomes = {shell("./a.out", env={"FAKE_CUDA_FAULT": str(number)}) for number in range(1, 25)}
    assert outcomes == {
        "10\n",
        "fit cannot use the GPU: unknown error\n",
        "the GPU has failed, and the model's state is lost: unknown error\n",
    }


def test_a_build_for_a_gpu_that_fuses_multiply_adds_is_refused(monkeypatch):
    if "fma" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this processor cannot fuse them")
    monkeypatch.setattr("standalone.emulated.KERNEL_FLAGS", ("-O2", "-w", "-ffp-contract=fast"))
    export(FIT, "step B=2", "emulator")
    lines = run('OK(fit_create("out/fit.bin", 1)); puts(fit_error(NULL));', "emulator", creates=False)
    assert lines == ["fit.cu must be built with nvcc --fmad=false"]
