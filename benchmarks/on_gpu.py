#!/usr/bin/env python3
"""The proof on a real GPU: `make test-gpu`.

Runs the tests on `gpu`, races the peers, sets each workload's slowest kernels against the copy bandwidth and
the product rate of this GPU, and races PyTorch on its tensor cores. Name some of the parts to run only those.
A test that starts more ranks than the host has cards is skipped, and the summary says so.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))  # a plain checkout will do
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))

from models import WORKLOADS  # noqa: E402
from report import print_table, race  # noqa: E402

import mlgraph  # noqa: E402

SHOWN_KERNELS = 4


class Ceilings(NamedTuple):
    gb_per_second: float  # read and written by a copy that is larger than the cache
    gflop_per_second: float  # of a large f32 product in cuBLAS, without TF32


def measure_ceilings() -> Ceilings:
    import cupy
    from cupyx.profiler import benchmark

    x = cupy.random.random((8192, 8192), np.float32)
    y = cupy.empty_like(x)
    copy, product = (
        np.median(benchmark(action, n_repeat=10, n_warmup=2).gpu_times)
        for action in (lambda: cupy.copyto(y, x), lambda: x @ x)
    )
    return Ceilings(2 * x.nbytes / copy / 1e9, 2 * len(x) ** 3 / product / 1e9)


def profile_of(name: str) -> dict[str, Any]:
    inputs, state = WORKLOADS[name].data(np.random.default_rng(0))
    model = mlgraph.load(HERE / f"{name}.mlg", device="gpu")
    for key, value in state.items():
        model.state[key] = value
    return model.step.profile(*(mlgraph.to_device(each, "gpu") for each in inputs.values())).to_dict()


def show_kernels(workloads: list[str], ceilings: Ceilings) -> None:
    print(f"copy: {ceilings.gb_per_second:.0f} GB/s; f32 product: {ceilings.gflop_per_second:.0f} GFLOP/s")
    for name in workloads:
        for kernel in sorted(profile_of(name)["kernels"], key=lambda each: -each["seconds"])[:SHOWN_KERNELS]:
            line = f"{name:12} {kernel['name']:24} {kernel['launches']:5} x "
            line += f"{kernel['seconds'] / kernel['launches'] * 1e6:7.1f} us"
            if not kernel["work_varies"]:
                line += f"  {kernel['gb_per_second'] / ceilings.gb_per_second:5.0%} of the copy"
                line += f"  {kernel['gflop_per_second'] / ceilings.gflop_per_second:5.0%} of the product"
            print(line)


def show_softmax(ceilings: Ceilings) -> None:
    """Also at 32 times the size, since the workload's own array fits in a large GPU's cache."""
    import cupy
    from cupyx.profiler import benchmark

    def seconds(action: Callable[[], Any]) -> float:
        return (
            np.median(
                benchmark(lambda: [action() is None for _ in range(50)], n_repeat=9, n_warmup=2).gpu_times
            )
            / 50
        )

    step = mlgraph.load(HERE / "softmax.mlg", device="gpu").step
    (rows,) = WORKLOADS["softmax"].data(np.random.default_rng(0))[0].values()
    for copies in (1, 32):
        x = cupy.tile(cupy.asarray(rows), (copies, 1))
        taken = seconds(partial(step, x, keep_on_device=True))
        rate = 2 * x.nbytes / taken / 1e9
        share = rate / ceilings.gb_per_second
        print(f"softmax of {x.shape}: {taken * 1e6:.1f} us, {rate:.0f} GB/s, {share:.0%} of the copy")


def main() -> None:
    parts = ["tests", "race", "kernels", "tensor-cores"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    options = parser.parse_args()
    try:
        mlgraph.to_device([0], "gpu")
    except mlgraph.DeviceError as error:
        sys.exit(f"this needs a GPU\n{error}")
    if "tests" in options.parts:
        command = [sys.executable, "-m", "pytest", "-qrfEs", "-n", "auto", "--devices", "gpu", "-k", "gpu"]
        if subprocess.run(command, cwd=HERE.parent).returncode:
            sys.exit("the tests failed on the GPU")
    if "race" in options.parts:
        print_table(race(*options.workloads, "--device", "gpu"))
    if "kernels" in options.parts:
        ceilings = measure_ceilings()
        show_softmax(ceilings)
        show_kernels(options.workloads, ceilings)
    if "tensor-cores" in options.parts:
        sys.exit(subprocess.run([sys.executable, HERE / "tensor_cores.py"]).returncode)


if __name__ == "__main__":
    main()
