import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import mlgraph

TRAINING = """
const TARGET = random_normal([5, 3])
state w = random_normal([4, 3])
state steps = 0
graph step() {
    loss = mean((dropout(random_normal([5, 4]), 0.2) @ w - TARGET) ** 2)
    adam([w], grad(loss, [w]), lr=0.1)
    steps := steps + 1
    return loss
}"""


def trained(steps, device="cpu"):
    model = mlgraph.loads(TRAINING, device=device, seed=3)
    for _ in range(steps):
        model.step()
    return model


def contents(model):
    return {name: value.tobytes() for name, value in model.state.items()}


def test_training_resumes_in_a_new_process_to_the_bit(device, tmp_path):
    path = tmp_path / "run 1 ü.safetensors"
    trained(2, device).state.save(path)
    script = f"""
import mlgraph
model = mlgraph.loads({TRAINING!r}, device={device!r})
model.state.load({str(path)!r})
for _ in range(4): model.step()
model.state.save({str(path)!r})"""
    subprocess.run([sys.executable, "-c", script], check=True)
    resumed = trained(0, device)
    resumed.state.load(path)
    assert contents(resumed) == contents(trained(6, device))
    assert set(resumed.state) == {"w", "steps", "w.m", "w.v", "w.t"}


def test_slots_are_held_and_saved_again_before_their_graph_is_compiled(tmp_path):
    trained(2).state.save(tmp_path / "a")
    model = trained(0)
    model.state.load(tmp_path / "a")
    model.state.save(tmp_path / "b")
    assert (tmp_path / "a").stat().st_size == (tmp_path / "b").stat().st_size
    assert contents(model) == contents(trained(2))


def test_loading_an_earlier_checkpoint_resets_the_slots_that_it_lacks(tmp_path):
    trained(0).state.save(tmp_path / "start")
    model = trained(3)
    model.state.load(tmp_path / "start")
    model.step()
    assert contents(model) == contents(trained(1))


def test_format_1_opens(tmp_path):
    """Written out here, and not by `save`, so that a change of format fails this test."""
    metadata = {"mlgraph.format": "1", "mlgraph.random_seed": "3", "mlgraph.random_position": "4"}
    save_file(dict(trained(2).state), tmp_path / "old", metadata)
    model = mlgraph.loads(TRAINING, device="cpu")
    model.state.load(tmp_path / "old")
    assert model.step() == trained(2).step()
    model.state.save(tmp_path / "new")
    with safe_open(tmp_path / "new", "numpy") as file:
        assert file.metadata() == metadata | {"mlgraph.random_position": "6"}


def test_a_checkpoint_of_the_first_release_opens_whole_and_resumes_to_the_bit(device):
    folder = Path(__file__).with_name("format_1")
    model = mlgraph.load(folder / "train.mlg", device=device)
    assert model.state.load(folder / "after_2.safetensors") == ([], [])
    np.testing.assert_equal(dict(model.state), load_file(folder / "after_2.safetensors"))
    for _ in range(4):
        model.step()
    found, expected = dict(model.state), load_file(folder / "after_6.safetensors")
    np.testing.assert_allclose(found.pop("u"), expected.pop("u"), rtol=1e-12)  # Adam takes a logarithm
    np.testing.assert_equal(found, expected)


GOOD = {"w": np.ones((4, 3), np.float32), "steps": np.array(9)}


@pytest.mark.parametrize(
    ("arrays", "metadata", "words"),
    [
        (GOOD | {"steps": np.ones(2, np.int64)}, None, r"steps in .* is i64\[2\]"),
        (GOOD | {"steps": np.array(0.5)}, None, "given floats"),
        (GOOD | {"other": np.ones(1)}, None, "the program has no other"),
        ({"w": GOOD["w"]}, None, "it lacks steps"),
        (GOOD, {"mlgraph.format": "99"}, "format 99"),
        (GOOD, {"mlgraph.random_seed": "x"}, "damaged"),
    ],
)
def test_a_failed_load_assigns_nothing(tmp_path, arrays, metadata, words):
    save_file(arrays, tmp_path / "bad", metadata)
    model = trained(1)
    with pytest.raises(mlgraph.InputError, match=words):
        model.state.load(tmp_path / "bad")
    assert contents(model) == contents(trained(1))


def test_a_lenient_load_skips_unmatched_names(tmp_path):
    save_file({"w": GOOD["w"], "other": np.ones(1)}, tmp_path / "part")
    model = trained(1)
    model.state.load(tmp_path / "part", strict=False)
    assert_array_equal(model.state["w"], GOOD["w"])
    assert model.state["steps"] == 1


def test_a_process_killed_while_saving_leaves_the_old_checkpoint(tmp_path):
    path = tmp_path / "run"
    trained(1).state.save(path)
    before = path.read_bytes()
    script = f"""
import mlgraph, os, signal
model = mlgraph.loads({TRAINING!r}, device="cpu")
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
model.state.save({str(path)!r})"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert path.read_bytes() == before


def test_states_are_copies_with_checked_names_and_shapes(loads):
    model = loads("state weights: f32[2]\nconst C = ones([2])\ngraph f() { return weights + C }")
    model.state["weights"][:] = 5
    assert_array_equal(model.f(), [1, 1])
    model.state["weights"] = [1, 2]
    assert_array_equal(model.f(), [2, 3])
    assert list(model.state) == ["weights"]
    with pytest.raises(mlgraph.InputError, match="did you mean 'weights'"):
        model.state["wieghts"] = [1, 2]
    with pytest.raises(mlgraph.InputError, match=r"is f32\[3\], but the state is f32\[2\]"):
        model.state["weights"] = [1, 2, 3]
