"""The residual network and PPO learn, and a run that is resumed ends where an unbroken one does."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph

EXAMPLES = Path(__file__).parents[1] / "examples"
RESNET = {"SIZE": 12, "WIDTHS": [8, 16], "BATCH": 32, "STEPS": 240}
TINY = {
    "resnet": {"SIZE": 4, "WIDTHS": [2], "BATCH": 4, "STEPS": 10},
    "ppo": {"GAMES": 3, "HORIZON": 8, "LIMIT": 5, "HIDDEN": 4, "EPOCHS": 2, "MINIBATCHES": 2},
}


def load(name, device="cpu", **options):
    return mlgraph.load(EXAMPLES / f"{name}.mlg", device, **options)


def train(model, count):
    return np.array([model.train() for _ in range(count)])


def test_resnet_learns_and_resumes(tmp_path):
    unbroken = load("resnet", consts=RESNET)
    assert unbroken.evaluate()[1] < 0.4
    train(unbroken, 200)
    unbroken.state.save(tmp_path / "run.safetensors")
    losses = train(unbroken, 40)
    assert unbroken.evaluate()[1] > 0.85

    resumed = load("resnet", consts=RESNET)
    resumed.state.load(tmp_path / "run.safetensors")
    assert_array_equal(train(resumed, 40), losses)
    assert {"step", "net.stem.gain.running_var", "net.stem.filters.velocity"} < set(resumed.state)
    for name in unbroken.state:  # so evaluating has changed nothing either
        assert_array_equal(resumed.state[name], unbroken.state[name], name)


def test_ppo_learns_to_balance_the_pole():
    model = load("ppo")
    assert model.evaluate() < 100
    train(model, 60)
    assert model.evaluate() > 400


@pytest.mark.parametrize("name", TINY)
def test_first_steps_agree_with_the_reference(compiled_device, name):
    if compiled_device == "cpu":
        pytest.skip("learning checks the CPU")
    ours, right = (load(name, each, consts=TINY[name]) for each in (compiled_device, "reference"))
    assert_allclose(train(ours, 2), train(right, 2), rtol=1e-4)
    for state in right.state:
        assert_allclose(ours.state[state], right.state[state], rtol=1e-3, atol=1e-4, err_msg=state)
