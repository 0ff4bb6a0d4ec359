"""Checks MiniLM and ResNet-18 against ONNX Runtime, and compares speeds in alternating rounds of one run.

    python benchmarks/onnx_models.py [minilm] [resnet18] [--threads N] [--rounds N] [--check-only]

Needs onnxruntime; huggingface_hub for MiniLM; torch and onnxscript for ResNet-18.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

import mlgraph

TOLERANCE = 1e-4


def minilm(folder):
    from huggingface_hub import hf_hub_download

    tokens = np.random.default_rng(0).integers(1000, 30000, (1, 128))
    mask = (np.arange(128) < 120).astype(np.int64)[None]
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), [
        tokens,
        mask,
        np.zeros_like(tokens),
    ]


def resnet18(folder):
    """The standard architecture, with random weights and statistics."""
    import torch
    from torch import nn

    def layer(inputs, outputs, size, stride):
        norm = nn.BatchNorm2d(outputs)
        norm.running_mean.normal_(0, 0.1)
        norm.running_var.uniform_(0.5, 1.5)
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        nn.init.kaiming_normal_(convolution.weight, nonlinearity="linear")
        return nn.Sequential(convolution, norm)

    class Block(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            stride = outputs // inputs
            self.body = nn.Sequential(
                layer(inputs, outputs, 3, stride), nn.ReLU(), layer(outputs, outputs, 3, 1)
            )
            self.shortcut = layer(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

        def forward(self, x):
            return torch.relu(self.body(x) + self.shortcut(x))

    torch.manual_seed(0)
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [layer(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    network = nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head).eval()
    image, path = torch.randn(1, 3, 224, 224), Path(folder, "resnet18.onnx")
    torch.onnx.export(network, (image,), path, input_names=["image"], verbose=False)
    return str(path), [image.numpy()]


def seconds(call):
    """The median of a few calls, after the other runtime's threads have stopped spinning."""
    time.sleep(0.2)
    times = []
    for _ in range(8):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def compare(name, path, inputs, arguments):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {each.name: value for each, value in zip(session.get_inputs(), inputs)}
    model = mlgraph.load(path, device="cpu", threads=arguments.threads)

    def ours():
        return model.main(*inputs)

    def theirs():
        return session.run(None, feed)[0]

    error, report = np.abs(ours() - theirs()).max(), model.main.explain(*inputs).to_dict()
    print(
        f"{name}: largest difference {error:.1e}; "
        f"{report['launches']} launches of {len(report['kernels'])} kernels"
    )
    if not arguments.check_only:
        rounds = [(seconds(ours), seconds(theirs)) for _ in range(arguments.rounds)]
        own, other = (1e3 * statistics.median(times) for times in zip(*rounds))
        ratios = sorted(b / a for a, b in rounds)
        print(
            f"{name}: mlgraph {own:.2f} ms, ONNX Runtime {other:.2f} ms; "
            f"{statistics.median(ratios):.2f} of its speed ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )
    return error <= TOLERANCE


def main():
    models = {"minilm": minilm, "resnet18": resnet18}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=list(models), help="minilm, resnet18 or both")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--check-only", action="store_true", help="compare values, and time nothing")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(models):
        parser.error(f"there is no model {min(unknown)}")
    print(f"ONNX Runtime {onnxruntime.__version__}, {arguments.threads} threads")
    with tempfile.TemporaryDirectory() as folder:
        matches = [compare(name, *models[name](folder), arguments) for name in arguments.models]
    if not all(matches):
        sys.exit(f"a result differs by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
