#!/usr/bin/env python3
"""Races programs made of small loops against Numba, and each gradient against its forward pass.

python race.py [NAME ...]

The results must agree. The contenders take turns at short rounds, and a ratio is the median over the rounds.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import with_numba

import mlgraph

HERE = Path(__file__).parent
ROUNDS, ROUND_SECONDS = 7, 0.2


def programs():
    """For each graph, its file and its arguments."""
    rng = np.random.default_rng(0)
    return {
        "orbit": ("orbit", [rng.uniform(0.5, 2, 4)]),
        "ensemble": ("orbit", [rng.uniform(0.5, 2, (10_000, 4))]),
        "garch": ("garch", [rng.normal(size=1_000_000)]),
        "tracker": ("tracker", [0.9 * np.eye(4) + 0.1 * np.eye(4, k=1), rng.normal(size=50_000)]),
        "alignment": ("alignment", list(rng.integers(0, 4, (2, 1000)))),
        "escape": ("escape", [each.ravel() for each in np.mgrid[-1.2:1.2:500j, -2:0.6:500j][::-1]]),
    }


def seconds(function, arguments):
    time.sleep(ROUND_SECONDS)  # until the last contender's threads stop spinning
    calls, start = 0, time.perf_counter()
    while (spent := time.perf_counter() - start) < ROUND_SECONDS:
        function(*arguments)
        calls += 1
    return spent / calls


def race(name, file, arguments):
    def graph(name, device="cpu", **options):
        return getattr(mlgraph.load(HERE / f"{file}.mlg", device=device, **options), name, None)

    ours, gradient = graph(name), graph(f"{name}_gradient")
    others = [getattr(with_numba, name), graph(name, disable="mlg-sink-loops")]
    for each in others:
        np.testing.assert_allclose(ours(*arguments), each(*arguments), rtol=1e-7)
    if gradient:
        gradient(*arguments)
        others.append(gradient)
    rounds = [[seconds(each, arguments) for each in (ours, *others)] for _ in range(ROUNDS)]
    own = statistics.median(times[0] for times in rounds)
    ratios = [f"{statistics.median(x[n] / x[0] for x in rounds):.2f}x" for n in range(1, 1 + len(others))]
    launches = graph(name, "gpu").explain(*arguments).to_dict()["launches"]
    return [f"`{name}`", f"{1e3 * own:.3g}", *ratios, *["-"] * (not gradient), f"{launches:,}"]


if __name__ == "__main__":
    print("| program | ms | Numba | without sinking | its gradient | launches on a GPU |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, program in programs().items():
        if name in (sys.argv[1:] or [name]):
            print(f"| {' | '.join(race(name, *program))} |", flush=True)
