#!/usr/bin/env python3
"""How time and memory grow, and how the thread pool behaves. Each figure comes from a fresh process.

python scaling.py [MEASUREMENT ...]
"""

from __future__ import annotations

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import mlgraph

ROLLOUT = Path(__file__).with_name("rollout.mlg")


def apart(function: Callable[..., Any], *arguments: Any, copies: int = 1) -> Any:
    """The median of what a function gives in some new processes, run side by side."""
    with ProcessPoolExecutor(copies, get_context("spawn")) as pool:
        futures = [pool.submit(function, *arguments) for _ in range(copies)]
        return statistics.median_low(future.result() for future in futures)


def seconds(function: Callable[[], Any], rounds: int = 1) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def rollout_step(graph: str = "step", batch: int = 256, **options: Any) -> Callable[[], Any]:
    inputs = [np.full(shape, 0.1, np.float32) for shape in ((batch, 16), (16, 16), (4, 16))]
    step = getattr(mlgraph.load(ROLLOUT, device="cpu", **options), graph)
    return lambda: step(*inputs)


def first_unrolled_step(sites: int) -> float:
    with tempfile.TemporaryDirectory() as os.environ["MLGRAPH_CACHE_DIR"]:
        return seconds(lambda: rollout_step("step_unrolled", 8, consts={"STEPS": sites})())


def call_sites() -> str:
    few, many = apart(first_unrolled_step, 100), apart(first_unrolled_step, 4000)
    return f"{few:.1f} s for 100 and {many:.1f} s for 4,000: {(many - few) / 3900 * 1e3:.1f} ms for each"


def compile_statements(count: int) -> tuple[float, float]:
    lines = "\n".join(f"x = sin(x) * {1 + number / count} + x" for number in range(count))
    with tempfile.TemporaryDirectory() as os.environ["MLGRAPH_CACHE_DIR"]:
        mlgraph.loads("graph f(x) { return sin(x) }", device="cpu").f(np.ones(8))
        before = peak_megabytes()
        taken = seconds(
            lambda: mlgraph.loads(f"graph f(x) {{\n{lines}\nreturn x }}", device="cpu").f(np.ones(8))
        )
    return taken, peak_megabytes() - before


def statements() -> str:
    few, many = apart(compile_statements, 1000), apart(compile_statements, 10_000)
    return f"1,000 take {few[0]:.1f} s and {few[1]:.0f} MB; 10,000 take {many[0]:.1f} s and {many[1]:.0f} MB"


def row_loop() -> str:
    model = mlgraph.loads(
        """graph f(start: f32[N, 64]) {
            x = start
            for i in range(1, N) { x[i] = tanh(x[i - 1] + x[i]) }
            return grad(sum(x), start)
        }""",
        device="cpu",
    )
    figures = []
    for length in (1000, 10_000):
        x = np.full((length, 64), 0.1, np.float32)
        model.f(x)
        arena = model.f.explain(x).to_dict()["arena_bytes"]
        taken = seconds(lambda x=x: model.f(x), 51)
        figures.append(f"{length:,} rows take {taken * 1e3:.2f} ms and {arena / 1e6:.2f} MB")
    return "; ".join(figures)


def warm_start() -> str:
    command = [sys.executable, "-m", "mlgraph", "run", ROLLOUT, "step", "B=256", "--device", "cpu"]
    command += [f"{name}=random" for name in ("start", "drift", "control")]
    commands = (command, [sys.executable, "-c", "import numpy"])
    rounds = [
        [seconds(lambda c=c: subprocess.run(c, check=True, capture_output=True)) for c in commands]
        for _ in range(16)
    ]
    ours, numpy = (statistics.median(each) for each in zip(*rounds[1:]))
    step = apart(step_seconds)
    return (
        f"{ours * 1e3:.0f} ms; importing NumPy takes {numpy * 1e3:.0f} ms, and the step {step * 1e3:.0f} ms"
    )


def resident_growth() -> float:
    step = rollout_step(batch=8)
    seconds(step, 100)
    before = peak_megabytes()
    for _ in range(10_000):
        step()
    return peak_megabytes() - before


def resident_size() -> str:
    return f"grows by {apart(resident_growth):.1f} MB over 10,000 steps"


def step_seconds(threads: int | None = None) -> float:
    step = rollout_step(threads=threads)
    step()
    return seconds(step, 60)


def idle_share() -> float:
    step_seconds()
    before = time.process_time()
    time.sleep(1)
    return time.process_time() - before


def pool() -> str:
    processes = 2 * len(os.sched_getaffinity(0))
    pooled, serial = (apart(step_seconds, threads, copies=processes) for threads in (None, 1))
    return (
        f"uses {apart(idle_share):.2%} of a core while idle; in {processes} processes at once, "
        f"a step takes {pooled / serial:.2f} times as long as with one thread each"
    )


MEASUREMENTS = {
    each.__name__: each for each in (call_sites, statements, row_loop, warm_start, resident_size, pool)
}

if __name__ == "__main__":
    for name in sys.argv[1:] or MEASUREMENTS:
        print(f"{name.replace('_', ' ')}: {MEASUREMENTS[name]()}", flush=True)
