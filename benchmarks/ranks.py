#!/usr/bin/env python3
"""What several ranks gain in training, and what a collective costs.

    mpiexec -n 2 -bind-to core python ranks.py [training] [collectives] [--device gpu] [--rounds 41]

`training` gives each rank one thread and a batch of its own of the `block` workload, and does the same with
PyTorch's DistributedDataParallel. Both are first checked against one process that takes all the batches. The
contenders then take short turns in a changing order, and each ratio is the median of the rounds' own ratios.

`collectives` times each kind by size, inside one call, and from that estimates larger jobs.
"""

from __future__ import annotations

import argparse
import math
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from models import block_data
from mpi4py import MPI

import mlgraph
from mlgraph.transforms.tensor.buckets.packing import FULL_BUCKET

WORLD = MPI.COMM_WORLD
BLOCK = Path(__file__).with_name("block.mlg")
STEPS_IN_A_ROUND = 5
TOLERANCE = 1e-2  # of an update
SIZES = [4 << 4 * power for power in range(7)]  # bytes, up to 64 MiB

Step = Callable[[], Any]


def say(text: str) -> None:
    if WORLD.rank == 0:
        print(text, flush=True)


def meet_quietly() -> None:
    """MPI's own barrier spins, which would slow a rank that is being timed."""
    request = WORLD.Ibarrier()
    while not request.Test():
        time.sleep(0.002)


def seconds(step: Step, count: int, ranks: int = WORLD.size) -> float:
    """Of one step on the slowest of the first few ranks, while the others idle."""
    meet_quietly()
    taken = 0.0
    if WORLD.rank < ranks:
        step()
        start = time.perf_counter()
        for _ in range(count):
            step()
        taken = (time.perf_counter() - start) / count
    meet_quietly()
    return WORLD.allreduce(taken, MPI.MAX)


def batch_of(rank: int) -> list[np.ndarray]:
    return list(block_data(np.random.default_rng(rank + 1))[0].values())


def starting_weights() -> dict[str, np.ndarray]:
    return {name: x for name, x in block_data(np.random.default_rng(0))[1].items() if "." not in name}


def ours(batch: list[np.ndarray], device: str, **options: Any) -> tuple[Step, Callable[[], np.ndarray]]:
    model = mlgraph.load(BLOCK, device, threads=1, **options)
    for name, value in starting_weights().items():
        model.state[name] = value
    if device == "gpu":
        batch = [mlgraph.to_device(each, f"gpu:{WORLD.rank}") for each in batch]
    return lambda: model.step(*batch), lambda: model.state["wq"]


def theirs(batch: list[np.ndarray], device: str, is_shared: bool) -> tuple[Step, Callable[[], np.ndarray]]:
    import torch
    import torch.nn.functional as nn

    class Block(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.p = torch.nn.ParameterDict({k: torch.tensor(x) for k, x in starting_weights().items()})

        def forward(self, x: Any, y: Any) -> Any:
            h, p = nn.layer_norm(x, [256]), self.p
            q, k, v = ((h @ p[name]).unflatten(-1, (8, 32)).transpose(1, 2) for name in ("wq", "wk", "wv"))
            x = x + nn.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2) @ p["wo"]
            x = x + nn.gelu(nn.layer_norm(x, [256]) @ p["up"], approximate="tanh") @ p["down"]
            return nn.mse_loss(x, y)

    place = f"cuda:{WORLD.rank}" if device == "gpu" else "cpu"
    block, tensors = Block().to(place), [torch.tensor(each, device=place) for each in batch]
    model = (
        torch.nn.parallel.DistributedDataParallel(block, gradient_as_bucket_view=True) if is_shared else block
    )
    adam = torch.optim.Adam(block.parameters(), fused=True)

    def step() -> float:
        adam.zero_grad()
        (loss := model(*tensors)).backward()
        adam.step()
        return loss.item()

    return step, lambda: block.p["wq"].detach().cpu().numpy()


def require_right(name: str, step: Step, weight: Callable[[], np.ndarray], expected: np.ndarray) -> None:
    """Two steps must move a weight as they do in one process with all the batches."""
    start = starting_weights()["wq"]
    step(), step()
    error = np.linalg.norm(weight() - expected) / np.linalg.norm(expected - start)
    if not error < TOLERANCE:
        raise SystemExit(f"{name} is wrong: the relative error of its update is {error:.1e}")


def training(options: argparse.Namespace) -> None:
    import torch

    device, count, batch = options.device, WORLD.size, batch_of(WORLD.rank)
    whole, weight = ours([np.concatenate(each) for each in zip(*map(batch_of, range(count)))], device)
    whole(), whole()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        address = f"file://{WORLD.bcast(folder)}/ranks"
        backend = "nccl" if device == "gpu" else "gloo"
        torch.distributed.init_process_group(backend, address, rank=WORLD.rank, world_size=count)
        shared = {
            "mlgraph": ours(batch, device, comm=WORLD),
            "mlgraph without overlap": ours(batch, device, comm=WORLD, disable="overlap-collectives"),
            "PyTorch DDP": theirs(batch, device, is_shared=True),
        }
        for name, contender in shared.items():
            require_right(name, *contender, weight())
        alone = {"mlgraph": ours(batch, device)[0], "PyTorch": theirs(batch, device, is_shared=False)[0]}
        steps = {name: (step, count) for name, (step, _) in shared.items()}
        steps["mlgraph exchanging nothing"] = alone["mlgraph"], count
        steps |= {f"{name} alone": (step, 1) for name, step in alone.items()}
        # Whoever follows a contender that ran alone finds a core cold, so the order changes.
        orders = [random.Random(seed).sample(list(steps), len(steps)) for seed in range(options.rounds)]
        rounds = [
            {name: seconds(steps[name][0], STEPS_IN_A_ROUND, steps[name][1]) for name in order}
            for order in orders
        ]
        torch.distributed.destroy_process_group()
    say(f"{'contender':28}ranks  step, ms  throughput over its own on one rank")
    for name, (_, ranks) in steps.items():
        gains = sorted(ranks * each[f"{name.split()[0]} alone"] / each[name] for each in rounds)
        step = statistics.median(each[name] for each in rounds)
        spread = f"{statistics.median(gains):.2f} ({gains[0]:.2f} to {gains[-1]:.2f})" * (ranks > 1)
        say(f"{name:28}{ranks:5}{step * 1e3:10.2f}  {spread}")


# Each result feeds the next collective, so none overlaps another.
LOOPS = """
state x: f32[SIZE]
const SIZE = 1
graph all_sums(count: i64) { y = x; for _ in range(count) { y = all_sum(y) }; return y[0] }
graph all_maxima(count: i64) { y = x; for _ in range(count) { y = all_max(y) }; return y[0] }
graph all_gathers(count: i64) { y = x; for _ in range(count) { y = all_gather(y)[0] }; return y[0] }
"""


def collectives(options: argparse.Namespace) -> None:
    def cost(graph: Callable[[int], Any], count: int) -> float:
        pairs = [[seconds(lambda n=n: graph(n), 1) for n in (1, 1 + count)] for _ in range(options.rounds)]
        return statistics.median(long - short for short, long in pairs) / count

    say(f"{'bytes':>10}  all_sum, us  all_max, us  all_gather, us  MPI's Allreduce, us  all_sum, GB/s")
    sums = []
    for size in SIZES:
        model = mlgraph.loads(LOOPS, options.device, comm=WORLD, threads=1, consts={"SIZE": size // 4})
        count, array = max(2, min(2000, (1 << 26) // size)), np.zeros(size // 4, np.float32)
        times = [cost(graph, count) for graph in (model.all_sums, model.all_maxima, model.all_gathers)]
        plain = cost(lambda n, array=array: [WORLD.Allreduce(MPI.IN_PLACE, array) for _ in range(n)], count)
        columns = (f"{each * 1e6:{width},.1f}" for each, width in zip([*times, plain], (13, 13, 16, 21)))
        say(f"{size:10,}{''.join(columns)}{size / times[0] / 1e9:15.2f}")
        sums.append(times[0])
    ranks = WORLD.size
    latency, moved = sums[0] / math.ceil(math.log2(ranks)), 2 * (ranks - 1) / ranks * SIZES[-2]
    estimates(latency, moved / (sums[-2] - sums[0]))


class Job(NamedTuple):
    name: str
    step_seconds: float  # on one GPU
    gradient_bytes: float


JOBS = (Job("block on an H200", 286e-6, 3.15e6), Job("124M weights at 100 ms a step", 0.1, 496e6))
# Assumed, for one rank: inside a host of eight, and between hosts.
FAST_LINKS = {8: 200e9, 64: 40e9}


def efficiency(job: Job, ranks: int, latency: float, bandwidth: float) -> tuple[float, float]:
    """With no overlap, and with the backward pass hiding what it can of all but the last bucket."""
    buckets = math.ceil(job.gradient_bytes / FULL_BUCKET["gpu"])
    exchange = buckets * latency * math.log2(ranks) + 2 * (ranks - 1) / ranks * job.gradient_bytes / bandwidth
    exposed = max(exchange / buckets, exchange - job.step_seconds * 2 / 3)
    return job.step_seconds / (job.step_seconds + exchange), job.step_seconds / (job.step_seconds + exposed)


def estimates(latency: float, bandwidth: float) -> None:
    say(f"\nESTIMATED efficiency, at {latency * 1e6:.1f} us a hop and {bandwidth / 1e9:.1f} GB/s, as above")
    for job in JOBS:
        for ranks, fast in FAST_LINKS.items():
            links = {"the measured bandwidth": bandwidth, f"{fast / 1e9:.0f} GB/s": fast}
            spans = (
                "{:.0%} to {:.0%} at {}".format(*efficiency(job, ranks, latency, rate), name)
                for name, rate in links.items()
            )
            say(f"{job.name}, {ranks} GPUs: {'; '.join(spans)}")


def main() -> None:
    parts = {"training": training, "collectives": collectives}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--rounds", type=int, default=41)
    options = parser.parse_args()
    if WORLD.size == 1:
        mpiexec = Path(sys.executable).with_name("mpiexec")
        os.execv(mpiexec, [mpiexec, "-n", "2", "-bind-to", "core", sys.executable, *sys.argv])
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
