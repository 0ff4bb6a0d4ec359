"""Ranks save to one file and load from it, all of them or none."""

import errno
import json
import os
import shutil
import signal
import tracemalloc
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import mlgraph
from mlgraph.exec.storage.tensor_file import TensorFile

FILE = "run.safetensors"
TRAIN = """state w = random_normal([3])
state seen: f32[3]

graph step() {
    x = random_normal([3])
    seen := 0.9 * seen + x
    if rank() == 2 { seen := seen + random_normal([3]) }
    adam(w, all_mean(grad(sum((w - seen) ** 2), w)), lr=0.1)
    return sum(w * x)
}"""
PLAIN = """state a: f32[2]
state b: i64
graph step() { b := b + all_sum(1) }
graph remember() {
    ref p = a
    state p.old = ones_like(p)
    p.old := p.old + p
}"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plain(comm, text=PLAIN):
    return mlgraph.loads(text, "reference", comm=comm)


def values(model):
    return {name: each.tolist() for name, each in model.state.items()}


def metadata():
    return safe_open(FILE, "numpy").metadata()


def failure(action, *args):
    with pytest.raises((mlgraph.Error, KeyboardInterrupt)) as caught:
        action(*args)
    return str(caught.value)


def unbroken_and_resumed(comm, device):
    first, second = (mlgraph.loads(TRAIN, device, seed=seed, comm=comm) for seed in (3, 4))
    for _ in range(3):
        first.step()
    first.state.save(FILE)
    second.state.load(FILE)
    return [([model.step().item() for _ in range(3)], values(model)) for model in (first, second)]


def test_four_ranks_resume_to_the_bit(on_ranks, device):
    results = on_ranks(4, unbroken_and_resumed, device)
    for unbroken, resumed in results:
        assert unbroken == resumed
    assert len({tuple(state["seen"]) for (_, state), _ in results}) == 4
    assert {name for name in load_file(FILE) if ":" in name} == {f"rank:{rank}:seen" for rank in (1, 2, 3)}
    assert metadata()["mlgraph.format"] == "2"
    assert [bool(each) for each in json.loads(metadata()["mlgraph.ranks"])] == [False, False, True, False]


def save_plain(comm, differs, path=FILE):
    model = plain(comm)
    model.state["b"] = 7
    model.state["a"] = [1, 2 + (comm.rank if differs else 0)]
    model.state.save(path)
    return Path(path).read_bytes()


def test_ranks_that_are_alike_write_what_one_process_does(on_ranks):
    (alone,) = on_ranks(1, save_plain, False, "alone.safetensors")
    assert on_ranks(3, save_plain, False) == [alone] * 3  # which each has read as soon as save returned
    assert metadata()["mlgraph.format"] == "1"


def load_plain(comm, text=PLAIN, options={}):  # noqa: B006
    model = plain(comm, text)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.state.load(FILE, **options)
    return values(model), [str(each.message) for each in caught]


@pytest.mark.parametrize("count", [1, 2, 4])
def test_another_number_of_ranks_takes_the_first_ones_values(on_ranks, count):
    on_ranks(3, save_plain, True)
    results = on_ranks(count, load_plain)
    assert [state for state, _ in results] == [{"a": [1, 2], "b": 7}] * count
    (warning,) = [each for _, caught in results for each in caught]
    assert "saved by 3 ranks, which differed in a;" in warning


def test_rename_ignore_and_strict_apply_to_each_ranks_own_tensors(on_ranks):
    on_ranks(2, save_plain, True)
    other, renamed = "state c: f32[2]\nstate b: i64", {"rename": {"a": "c"}}
    assert on_ranks(2, load_plain, other, renamed) == [({"c": [1, x], "b": 7}, []) for x in (2, 3)]
    assert "differed in c;" in load_plain(None, other, renamed)[1][0]
    untouched = {"a": [0, 0], "b": 7}, []
    assert on_ranks(2, load_plain, PLAIN, {"ignore": "a"}) == [untouched] * 2
    assert load_plain(None, PLAIN, {"ignore": "a"}) == untouched
    assert on_ranks(2, load_plain, "state b: i64", {"strict": False}) == [({"b": 7}, [])] * 2
    assert failure(load_plain, None, "state b: i64").partition("\n")[0].endswith("the program has no a")


def slot_on_one_rank(comm, holder):
    saver, loader = plain(comm), plain(comm)
    if comm.rank == holder:
        saver.state["a.old"] = [5, 6]
    saver.state.save(FILE)
    loader.state["a.old"] = [9, 9]
    loader.state.load(FILE)
    loader.remember()
    return loader.state["a.old"].tolist()


@pytest.mark.parametrize("holder", [0, 1])
def test_a_slot_that_only_one_rank_has(on_ranks, holder):
    assert on_ranks(3, slot_on_one_rank, holder) == [[5, 6] if x == holder else [1, 1] for x in range(3)]
    state, (warning,) = load_plain(None)
    assert ("a.old" in state) == (holder == 0)
    assert "differed in a.old;" in warning


def tensors_of_every_kind(comm):
    text = "state big: f32[4000001]\nstate z: c64[2]\nstate h: bf16\nstate flag: bool[3]\nstate none: i32[0]"
    saver, loader = plain(comm, text), plain(comm, text)
    own = {"big": np.arange(4000001) * comm.rank, "z": [1j, comm.rank * 1j], "h": comm.rank}
    for name, value in (own | {"flag": np.arange(3) == comm.rank}).items():
        saver.state[name] = value
    tracemalloc.start()
    saver.state.save(FILE)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    loader.state.load(FILE)
    for name, value in saver.state.items():
        assert_array_equal(loader.state[name], value, strict=True)
    return peak


def test_tensors_of_every_kind_travel_in_pieces(on_ranks):
    assert max(on_ranks(3, tensors_of_every_kind)) < 8_000_000  # half of one rank's


def test_other_readers_see_the_first_ranks_tensors():
    notes = {"mlgraph.format": "2", "mlgraph.ranks": "[{}, {}]"}
    save_file({"a": np.float32([1]), "rank:1:a": np.float32([2])}, FILE, notes)
    text = f'graph main() {{ return load("{FILE}"), load("{FILE}", "a"), load("{FILE}", "rank:1:a") }}'
    assert_array_equal(plain(None, text).main(), [[1], [1], [2]])


@pytest.mark.parametrize(
    "ranks", ["3", "[1, 2]", "[{}]", '[{}, {"lacks": 3}]', '[{}, {"random_position": "far"}]', "[{"]
)
def test_a_damaged_list_of_ranks(ranks):
    save_file({"rank:1:b": np.array(1)}, FILE, {"mlgraph.format": "2", "mlgraph.ranks": ranks})
    assert "it is damaged" in failure(load_plain, None)


def failing_save(comm, culprit):
    model = plain(comm)
    model.state["b"] = comm.rank
    target, error = {
        0: ("os.fsync", OSError(errno.ENOSPC, "No space left")),
        2: ("mlgraph.exec.ranks.mpi.MpiGroup.hand_over", mlgraph.DeviceError("it broke")),
    }[culprit]
    with patch(target, side_effect=error) if comm.rank == culprit else nullcontext():
        message = failure(model.state.save, FILE)
    model.step()  # they are still in step
    return message


@pytest.mark.parametrize(
    ("culprit", "message"),
    [(0, f"cannot write {FILE}: No space left (on rank 0)"), (2, "it broke (on rank 2)")],
)
def test_a_save_that_fails_on_one_rank(on_ranks, culprit, message):
    before = on_ranks(3, save_plain, False)[0]
    assert on_ranks(3, failing_save, culprit) == [message] * 3
    assert (os.listdir(), Path(FILE).read_bytes()) == ([FILE], before)


def failing_load(comm, error):
    model = plain(comm)
    model.state["a"], model.state["a.old"] = [8, comm.rank], [3, 3]
    before = values(model)
    with patch.object(TensorFile, "require_unwritten", side_effect=error if comm.rank == 1 else None):
        message = failure(model.state.load, FILE)
    assert values(model) == before
    return message


def test_a_load_that_fails_on_one_rank_at_the_last_moment_changes_none(on_ranks):
    on_ranks(3, save_plain, True)
    assert on_ranks(3, failing_load, mlgraph.InputError("it broke")) == ["it broke (on rank 1)"] * 3
    assert on_ranks(3, failing_load, KeyboardInterrupt()) == ["interrupted on rank 1"] * 3


def from_own_folders(comm, verb, names):
    model = plain(comm)
    os.makedirs(str(comm.rank), exist_ok=True)
    os.chdir(str(comm.rank))
    try:
        getattr(model.state, verb)(names[comm.rank])
    except mlgraph.InputError as error:
        return error.message


@pytest.mark.parametrize("verb", ["save", "load"])
def test_a_name_counts_for_the_file_that_it_leads_to(on_ranks, verb):
    on_ranks(2, save_plain, False)
    os.symlink(FILE, "link")
    assert on_ranks(2, from_own_folders, verb, [f"../{FILE}", "../link"]) == [None] * 2
    for message in on_ranks(2, from_own_folders, verb, [FILE, FILE]):
        assert f"files: {Path.cwd()}/0/{FILE} on rank 0, and {Path.cwd()}/1/{FILE} on rank 1" in message


def two_models(comm):
    return failure([plain(comm), plain(comm)][comm.rank].state.save, FILE)


def test_ranks_that_save_different_models(on_ranks):
    assert all("the ranks disagree while saving" in each for each in on_ranks(2, two_models))
    assert not os.listdir()


def load_on_hosts_of_their_own(comm):
    """The path leads each rank to its own working directory, as if that were its host's disk."""
    return from_own_folders(comm, "load", [f"/proc/self/cwd/{FILE}"] * 2)


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="it needs /proc")
def test_hosts_that_share_no_file_system(on_ranks):
    os.mkdir("0")
    on_ranks(2, save_plain, False, f"0/{FILE}")
    for message in on_ranks(2, load_on_hosts_of_their_own):
        assert "exists for rank 0 on" in message
        assert "but not for rank 1 on" in message
    os.utime(shutil.copy(f"0/{FILE}", "1"), (0, 0))
    assert on_ranks(2, load_on_hosts_of_their_own) == [None] * 2
    Path("1", FILE).write_bytes(Path("0", FILE).read_bytes()[:-1] + b"\1")
    assert all("and another for rank 1" in each for each in on_ranks(2, load_on_hosts_of_their_own))


def save_after_ctrl_c(comm, device, interrupted):
    model = mlgraph.loads(PLAIN, device, comm=comm)

    def train():
        try:
            for step in range(9):
                if step == 4 and comm.rank in interrupted:  # between two calls, while the rest are in one
                    signal.raise_signal(signal.SIGINT)
                model.step()
        finally:
            model.state.save(FILE)

    return failure(train)


@pytest.mark.parametrize("interrupted", [[0], [1, 2], [0, 1, 2]])
def test_a_save_outlasts_the_call_that_ctrl_c_stops(on_ranks, device, interrupted):
    messages = on_ranks(3, save_after_ctrl_c, device, interrupted)
    assert [each.startswith("interrupted on") for each in messages] == [
        x not in interrupted for x in range(3)
    ]
    assert load_file(FILE)["b"] == 3 * 4


def save_on_one_rank(comm):
    model = plain(comm)
    return failure(lambda: model.step() if comm.rank else model.state.save(FILE))


def test_a_save_on_one_rank_alone_is_an_error(on_ranks):
    assert all("rank 0 is saving the state; rank 1 is calling" in x for x in on_ranks(2, save_on_one_rank))
