#!/usr/bin/env python3
"""Races the scientific library against JAX, SciPy, NumPy or PyTorch, whichever is best at each program.

The method is that of race.py.
"""

import statistics
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
import torch
from race import ROUNDS, seconds

import mlgraph

jax.config.update("jax_enable_x64", True)


def process(p, x, y):
    gaps = jnp.sum((x[:, None] - x[None]) ** 2, -1)
    low = jnp.linalg.cholesky(jnp.exp(p[0] - gaps * jnp.exp(p[1])) + jnp.exp(p[2]) * jnp.eye(len(x)))
    white = jax.scipy.linalg.solve_triangular(low, y, lower=True)
    return 0.5 * white @ white + jnp.sum(jnp.log(jnp.diag(low)))


def spectral(c, start, k2):
    def step(carry, _):
        old, u = carry
        return (u, 2 * u - old - c * c * jnp.fft.irfft2(k2 * jnp.fft.rfft2(u))), None

    return jnp.sum(jax.lax.scan(step, (start, start), length=50)[0][1] ** 2)


def jitted(function):
    compiled = jax.jit(function)
    return lambda *arguments: jax.block_until_ready(compiled(*arguments))


def races():
    """For each: our graph, the peer's name and function, and the arguments."""
    rng = np.random.default_rng(0)
    normal, k2 = rng.standard_normal, np.fft.fftfreq(256)[:, None] ** 2 + np.fft.rfftfreq(256) ** 2
    points = np.array([0.0, -1, -2]), normal((500, 3)), normal(500)
    small = normal((100_000, 4, 4)) + 4 * np.eye(4), normal((100_000, 4, 1))
    grid = rng.uniform(0.5, 1, (256, 256)), normal((256, 256)), k2
    return {
        "process": ("process", "JAX", jitted(jax.value_and_grad(process)), points),
        "system": ("solved", "NumPy", np.linalg.solve, (normal((1500, 1500)), normal(1500))),
        "systems": ("solved", "NumPy", np.linalg.solve, small),
        "spectrum": ("eigenvalues", "NumPy", np.linalg.eigvalsh, (normal((500, 500)),)),
        "spectral": ("spectral", "JAX", jitted(jax.grad(spectral)), grid),
        "gammas": ("gammas", "SciPy", scipy.special.gammaln, (rng.uniform(0.1, 50, 1_000_000),)),
        "order": ("ordered", "NumPy", np.sort, (normal(1_000_000, "f"),)),
        "best": (
            "best",
            "PyTorch",
            lambda x: tuple(torch.from_numpy(x).topk(5)),
            (normal((16, 50_000), "f"),),
        ),
    }


if __name__ == "__main__":
    model = mlgraph.load(Path(__file__).with_suffix(".mlg"), device="cpu")
    print("| program | ms | peer | ratio |\n|---|--:|---|--:|")
    for name, (graph, peer, theirs, arguments) in races().items():
        if name not in (sys.argv[1:] or [name]):
            continue
        ours = getattr(model, graph)
        for own, right in zip(*(jax.tree.leaves(each(*arguments)) for each in (ours, theirs)), strict=True):
            assert np.linalg.norm(own - np.asarray(right)) <= 1e-7 * np.linalg.norm(right)
        rounds = [(seconds(ours, arguments), seconds(theirs, arguments)) for _ in range(ROUNDS)]
        own, ratio = statistics.median(x for x, _ in rounds), statistics.median(y / x for x, y in rounds)
        print(f"| `{name}` | {1e3 * own:.3g} | {peer} | {ratio:.2f}x |", flush=True)
