"""Each example does the work that its header claims."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mlgraph

EXAMPLES = Path(__file__).parents[1] / "examples"

# The graph that takes a step, and consts that make it small enough for the slow devices.
SMALL = {
    "policy": ("train", {"BATCH": 8, "HORIZON": 4, "HIDDEN": 8}),
    "poker": ("step", {"RANKS": 3, "SUITS": 2, "STAKES": [1, 3]}),
    "gpt": ("train", {"CONTEXT": 4, "WIDTH": 8, "HEADS": 2, "LAYERS": 1, "BATCH": 2}),
    "graph_convolution": ("train", {"NODES": 120}),
    "custom_kernel": ("train", {"CHANNELS": 5, "LENGTH": 9}),
}


def steps(model, graph, count):
    return np.array([getattr(model, graph)() for _ in range(count)])


def load(name, device="cpu", **options):
    return mlgraph.load(EXAMPLES / f"{name}.mlg", device, **options)


def test_every_example_is_listed():
    assert {path.stem for path in EXAMPLES.glob("*.mlg")} == set(SMALL)


@pytest.mark.parametrize("name", SMALL)
def test_first_steps_agree_with_the_reference(compiled_device, name):
    graph, consts = SMALL[name]
    actual, right = (
        steps(load(name, each, consts=consts), graph, 3) for each in (compiled_device, "reference")
    )
    assert_allclose(actual, right, rtol=1e-3)


@pytest.mark.parametrize("seed", [0, 7])
def test_policy_learns_to_balance(seed):
    losses = steps(load("policy", seed=seed), "train", 200)
    assert losses[-20:].mean() < 0.5 * losses[0]


def test_poker_approaches_an_equilibrium():
    exploitability = steps(load("poker"), "step", 100)
    assert exploitability[0] > 1
    assert 0 < exploitability[-1] < 0.02


def test_gpt_learns_its_text():
    model = load("gpt")
    losses = steps(model, "train", 300)
    assert losses[0] > 3 > 0.3 > losses[-10:].mean()
    written = "".join(model.alphabet()[code] for code in model.sample("at noon the b", 40, 0.1))
    assert written == "at noon the baker comes with her cart. she takes six "


def test_graph_convolution_finds_the_communities():
    accuracy = steps(load("graph_convolution"), "train", 100)[:, 1]
    assert accuracy[0] < 0.5 < 0.95 < accuracy[-1]


def test_custom_kernel_recovers_the_decays():
    errors = steps(load("custom_kernel"), "train", 300)[:, 1]
    assert errors[0] > 0.3 > 0.01 > errors[-1]
