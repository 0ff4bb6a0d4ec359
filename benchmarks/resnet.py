"""Races a training step of ResNet-18 against eager PyTorch, for time and for memory.

    python benchmarks/resnet.py [--batch 32] [--size 224] [--rounds 5]

Each side runs in a process of its own, from the same weights, and they take turns. The losses of two steps
must agree, and so must what those steps add to each weight and statistic. Memory is the process's peak
resident size, less its size after its imports. Needs torch, and Linux.
"""

import argparse
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

PROGRAM = Path(__file__).with_suffix(".mlg")
LOSS_TOLERANCE = 1e-3
CHANGE_TOLERANCE = 0.05  # rounding flips a few relus and maxima, and the next step feels it


class Ours:
    def __init__(self):
        import mlgraph

        self.load = mlgraph.load

    def start(self, weights, images, labels):
        self.model = self.load(PROGRAM, device="cpu")
        for name in weights:
            self.model.state[name] = weights[name]
        self.step = lambda: float(self.model.step(images, labels))

    def state(self):
        return {name: np.array(self.model.state[name]) for name in self.model.state if "velocity" not in name}


class Torch:
    def __init__(self):
        import torch

        self.torch = torch
        torch.optim.SGD([torch.zeros(1)])  # which imports much more

    def start(self, weights, images, labels):
        torch = self.torch
        self.tensors = {name: torch.tensor(weights[name], requires_grad=True) for name in weights}
        self.optimiser = torch.optim.SGD(self.tensors.values(), lr=0.01, momentum=0.9)
        for gain in (name for name in weights if name.endswith("gain")):
            self.tensors[f"{gain}.running_mean"] = torch.zeros_like(self.tensors[gain])
            self.tensors[f"{gain}.running_var"] = torch.ones_like(self.tensors[gain])
        self.images, self.labels = torch.from_numpy(images), torch.from_numpy(labels)

    def convolve(self, x, layer, stride=1):
        nn = self.torch.nn.functional
        names = "filters", "gain.running_mean", "gain.running_var", "gain", "bias"
        filters, *norm = (self.tensors[f"net.{layer}.{name}"] for name in names)
        return nn.batch_norm(
            nn.conv2d(x, filters, None, stride, filters.shape[-1] // 2), *norm, training=True
        )

    def step(self):
        nn, tensors = self.torch.nn.functional, self.tensors
        self.optimiser.zero_grad()
        x = nn.max_pool2d(self.convolve(self.images, "stem", 2).relu_(), 3, 2, 1)
        for block in (f"blocks.{number}" for number in range(8)):
            stride = len(tensors[f"net.{block}.first.filters"]) // x.shape[1]
            y = self.convolve(self.convolve(x, f"{block}.first", stride).relu_(), f"{block}.second")
            x = y.add_(x if stride == 1 else self.convolve(x, f"{block}.shortcut", stride)).relu_()
        loss = nn.cross_entropy(x.mean([2, 3]) @ tensors["net.head.w"] + tensors["net.head.b"], self.labels)
        loss.backward()
        self.optimiser.step()
        return loss.item()

    def state(self):
        return {name: each.detach().numpy() for name, each in self.tensors.items()}


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def serve(pipe, contender, folder, options):
    rng = np.random.default_rng(0)
    images = rng.standard_normal((options.batch, 3, options.size, options.size), np.float32)
    side, labels = contender(), rng.integers(0, 1000, options.batch)
    baseline = megabytes("VmRSS")
    with np.load(folder / "start.npz") as weights:
        side.start(weights, images, labels)
    (first, first_seconds), second = timed(side.step), side.step()
    peak = megabytes("VmHWM") - baseline
    np.savez(folder / f"{contender.__name__}.npz", **side.state())
    pipe.send(([first, second], first_seconds, peak))
    while pipe.recv():
        pipe.send(timed(side.step)[1])


def worst_change(folder):
    """The largest relative difference between what the two sides did to a tensor, and its name."""
    start, ours, theirs = (np.load(folder / f"{name}.npz") for name in ("start", "Ours", "Torch"))
    norm = np.linalg.norm
    return max(
        (norm(ours[name] - theirs[name]) / norm(theirs[name] - start.get(name, 0)), name) for name in theirs
    )


def race(folder, options):
    import mlgraph

    np.savez(folder / "start.npz", **mlgraph.load(PROGRAM, device="cpu", seed=0).state)
    spawn, pipes, starts = multiprocessing.get_context("spawn"), [], []
    for contender in Ours, Torch:
        pipe, far_end = spawn.Pipe()
        spawn.Process(target=serve, args=(far_end, contender, folder, options), daemon=True).start()
        far_end.close()
        pipes.append(pipe)
        starts.append(pipe.recv())
    rounds = [[], []]
    for _ in range(options.rounds):
        for pipe, times in zip(pipes, rounds):
            time.sleep(0.1)  # let the other's threads stop spinning
            pipe.send(True)
            times.append(pipe.recv())
    for pipe in pipes:
        pipe.send(False)
    for name, (losses, first, peak), times in zip(("mlgraph", "PyTorch"), starts, rounds):
        print(
            f"{name}: losses {losses[0]:.5f} and {losses[1]:.5f}, first step {first:.1f} s, "
            f"then {statistics.median(times):.3f} s, peak memory {peak:.0f} MB"
        )
    ratios, (error, name) = sorted(theirs / ours for ours, theirs in zip(*rounds)), worst_change(folder)
    print(f"the changes to the state differ by at most {error:.1e}, in {name}")
    print(
        f"{statistics.median(ratios):.2f} of PyTorch's speed ({ratios[0]:.2f} to {ratios[-1]:.2f}), "
        f"in {starts[0][2] / starts[1][2]:.2f} of its memory"
    )
    return np.allclose(starts[0][0], starts[1][0], rtol=LOSS_TOLERANCE) and error <= CHANGE_TOLERANCE


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--size", type=int, default=224, help="of an image's side")
    parser.add_argument("--rounds", type=int, default=5)
    with tempfile.TemporaryDirectory() as folder:
        if not race(Path(folder), parser.parse_args()):
            sys.exit("the two sides disagree")


if __name__ == "__main__":
    main()
