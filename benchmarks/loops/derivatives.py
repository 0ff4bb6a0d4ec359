#!/usr/bin/env python3
"""Races derivatives against JAX, and times a gradient through `while` at several lengths.

The method is that of race.py. JAX's `wave` has checkpoints written by hand.
"""

import statistics

import jax
import jax.numpy as jnp
import numpy as np
from race import HERE, ROUNDS, seconds

import mlgraph

jax.config.update("jax_enable_x64", True)


@jax.jacfwd
def slopes(p, t):
    return jnp.sum(p[:4] * jnp.exp(-p[4:8] * t[:, None]) * jnp.cos(p[8:] * t[:, None]), 1)


@jax.grad
def wave(c, start):
    def step(carry, _):
        old, u = carry
        around = jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) + jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1)
        return (u, 2 * u - old + c * c * (around - 4 * u)), None

    segment = jax.checkpoint(lambda carry, _: jax.lax.scan(step, carry, length=40))
    return jnp.sum(jax.lax.scan(segment, (start, start), length=50)[0][1] ** 2)


def clipped(a, b, xs, labels):
    def slope(x, label):
        parts = jax.grad(lambda a, b: -jax.nn.log_softmax(jnp.tanh(x @ a) @ b)[label], (0, 1))(a, b)
        norm = jnp.sqrt(sum(jnp.sum(each**2) for each in parts))
        return [each / jnp.maximum(norm, 1) for each in parts]

    return [each.mean(0) for each in jax.vmap(slope)(xs, labels)]


def races():
    rng = np.random.default_rng(0)
    a, b, xs = (rng.standard_normal(shape, np.float32) / 8 for shape in ((128, 64), (64, 10), (256, 128)))
    return {
        slopes: (rng.uniform(0.5, 2, 12), np.linspace(0, 5, 2000)),
        wave: (rng.uniform(0.3, 0.5, (256, 256)), rng.normal(size=(256, 256))),
        clipped: (a, b, xs, rng.integers(0, 10, 256)),
    }


def timed(ours, other, arguments):
    """Our time, and the other's over it."""
    rounds = [(seconds(ours, arguments), seconds(other, arguments)) for _ in range(ROUNDS)]
    return statistics.median(own for own, _ in rounds), statistics.median(
        their / own for own, their in rounds
    )


def megabytes(graph, arguments):
    return f"{graph.explain(*arguments).to_dict()['arena_bytes'] / 1e6:.3g}"


if __name__ == "__main__":
    model = mlgraph.load(HERE / "derivatives.mlg", device="cpu")
    print("| program | ms | JAX | temporaries, MB |\n|---|--:|--:|--:|")
    for function, arguments in races().items():
        ours, theirs = getattr(model, function.__name__), jax.jit(function)
        for own, right in zip(
            jax.tree.leaves(ours(*arguments)), jax.tree.leaves(theirs(*arguments)), strict=True
        ):
            assert np.linalg.norm(own - right) <= 1e-4 * np.linalg.norm(right)
        own, ratio = timed(ours, lambda *given, f=theirs: jax.block_until_ready(f(*given)), arguments)
        print(
            f"| `{function.__name__}` | {1e3 * own:.3g} | {ratio:.2f}x | {megabytes(ours, arguments)} |",
            flush=True,
        )

    print("\n| iterations | ns for each | over the loop alone | temporaries, MB |\n|--:|--:|--:|--:|")
    for count in (1_000, 100_000, 10_000_000):
        arguments = np.linspace(0.5, 2, 64), np.int64(count)
        model.drift(*arguments), model.drift_gradient(*arguments)
        alone, ratio = timed(model.drift, model.drift_gradient, arguments)
        each, memory = 1e9 * alone * ratio / count, megabytes(model.drift_gradient, arguments)
        print(f"| {count:,} | {each:.0f} | {ratio:.2f}x | {memory} |", flush=True)
