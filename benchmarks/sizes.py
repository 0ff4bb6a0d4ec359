#!/usr/bin/env python3
"""The speed of a workload whose size has a bound of 512, over that of the program compiled for the very size.

python sizes.py [CASE ...] [--device cpu] [--seconds 4]

The two models take turns in one process. Each figure is the ratio of their median times.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import mlgraph

BOUND = 512


class Case(NamedTuple):
    program: str
    size: str
    shapes: Callable[[int], list[tuple[int, ...]]]  # of the arguments. A vector holds labels


CASES = {
    "block": Case("block", "B", lambda n: [(n, 128, 256)] * 2),
    "block-length": Case("block", "T", lambda n: [(8, n, 256)] * 2),
    "softmax": Case("softmax", "Rows", lambda n: [(n, 1000)]),
    "softmax-length": Case("softmax", "Classes", lambda n: [(4096, n)]),
    "convnet": Case("convnet", "B", lambda n: [(n, 3, 32, 32), (n,)]),
}


def arguments_of(case: Case, size: int) -> list[Any]:
    rng = np.random.default_rng(0)
    shapes = case.shapes(size)
    return [rng.integers(0, 10, x) if len(x) == 1 else rng.standard_normal(x, np.float32) for x in shapes]


def timed(step: Callable[..., Any], arguments: list[Any], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        step(*arguments)
    return (time.perf_counter() - start) / repeats


def race(case: Case, size: int, device: str, seconds: float) -> tuple[float, float]:
    """The time of a step, static and bounded."""
    path, arguments = Path(__file__).with_name(f"{case.program}.mlg"), arguments_of(case, size)
    steps = [mlgraph.load(path, device, bounds=bounds).step for bounds in ({}, {case.size: BOUND})]
    np.testing.assert_allclose(*(step(*arguments) for step in steps), rtol=1e-3, atol=1e-6)
    repeats = max(1, int(0.02 / timed(steps[0], arguments, 2)))
    times: list[list[float]] = [[], []]
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(times[0]) < 5:
        for step, own in zip(steps, times):
            own.append(timed(step, arguments, repeats))
    return statistics.median(times[0]), statistics.median(times[1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=4)
    options = parser.parse_args()
    for name in options.cases or CASES:
        for size in (BOUND, BOUND // 8):
            static, bounded = race(CASES[name], size, options.device, options.seconds)
            times = f"static {1e3 * static:9.3f} ms, bounded {1e3 * bounded:9.3f} ms"
            print(
                f"{name:15} {CASES[name].size:>7} = {size:3}: {times}, ratio {static / bounded:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
