#!/usr/bin/env python3
"""Races layers at their real sizes against PyTorch's own kernels, forwards and backwards.

Each program is the gradient of half the squared output, by every argument. The method is that of race.py.
"""

import statistics
import sys

import numpy as np
import torch
from race import ROUNDS, seconds
from torch.nn import functional

import mlgraph

CAUSAL = "softmax(where(tril(ones([4096, 4096], bool)), q @ swapaxes(k, -1, -2) / 8, -inf)) @ v"

# The shapes of the arguments, and the layer. PyTorch runs the same text unless it has its own.
LAYERS = {
    "attend": ([(1, 12, 4096, 64)] * 3, CAUSAL, "scaled_dot_product_attention(q, k, v, is_causal=True)"),
    "square": ([(32, 64, 56, 56), (64, 64, 3, 3)], "conv2d(x, w, padding=1)"),
    "stem": ([(16, 3, 224, 224), (64, 3, 7, 7)], "max_pool2d(conv2d(x, w, stride=2, padding=3), 3, 2, 1)"),
    "depthwise": ([(16, 96, 28, 28), (96, 1, 7, 7)], "conv2d(x, w, padding=3, groups=96)"),
    "audio": ([(4, 1, 1, 16000), (8, 1, 1, 256)], "conv2d(x, w)"),
    "pointwise": ([(32, 512, 7, 7), (2048, 512, 1, 1)], "conv2d(x, w)"),
    "atrous": ([(4, 256, 33, 33), (256, 256, 3, 3)], "conv2d(x, w, padding=12, dilation=12)"),
    "volume": ([(2, 32, 32, 32, 32), (32, 32, 3, 3, 3)], "conv3d(x, w, padding=1)"),
    "upsample": ([(32, 256, 8, 8), (256, 128, 4, 4)], "conv_transpose2d(x, w, stride=2, padding=1)"),
}


def in_torch(parameters, layer):
    forward = eval(f"lambda {parameters}: {layer}", dict(vars(functional)))

    def gradients(*arguments):
        tensors = [torch.from_numpy(each).requires_grad_() for each in arguments]
        y = forward(*tensors)
        return torch.autograd.grad(y, tensors, y)

    return gradients


def race(shapes, layer, their_layer=None):
    rng, parameters = np.random.default_rng(0), "q, k, v" if len(shapes) == 3 else "x, w"
    arguments = [rng.standard_normal(shape, "f") for shape in shapes]
    text = f"graph main({parameters}) {{ y = {layer}; return grad(0.5 * sum(y * y), [{parameters}]) }}"
    ours, on_gpu = (mlgraph.loads(text, device).main for device in ("cpu", "gpu"))
    theirs = in_torch(parameters, their_layer or layer)
    for own, right in zip(ours(*arguments), theirs(*arguments), strict=True):
        assert np.linalg.norm(own - right.numpy()) <= 2e-3 * np.linalg.norm(right)
    rounds = [(seconds(ours, arguments), seconds(theirs, arguments)) for _ in range(ROUNDS)]
    own, ratio = statistics.median(x for x, _ in rounds), statistics.median(y / x for x, y in rounds)
    megabytes = (each.explain(*arguments).to_dict()["arena_bytes"] / 1e6 for each in (ours, on_gpu))
    return [f"{1e3 * own:.3g}", f"{ratio:.2f}x", *(f"{each:.0f}" for each in megabytes)]


if __name__ == "__main__":
    print("| program | ms | PyTorch | temporaries, MB | planned on a GPU, MB |\n|---|--:|--:|--:|--:|")
    for name, layer in LAYERS.items():
        if name in (sys.argv[1:] or [name]):
            print(f"| `{name}` | {' | '.join(race(*layer))} |", flush=True)
