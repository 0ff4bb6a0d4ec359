"""Weights in and out: shards, names to ignore, and files for other libraries."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from commands import mlgraph as command
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import mlgraph

PROGRAM = """
state net = record(a=zeros([2]), b=zeros([3]))
state cache = record(keys=random_normal([2]))
graph main() { sgd(net, [1, 1], lr=1, momentum=0.5) }"""
INDEX = "w.safetensors.index.json"
HOMES = {"net.a": "1.safetensors", "net.b": "2.safetensors"}


def write_index(homes):
    Path(INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}))


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file({"net.a": np.float32([1, 2])}, "1.safetensors")
    save_file({"net.b": np.float16([3, 4, 5])}, "2.safetensors")
    write_index(HOMES)
    return mlgraph.loads(PROGRAM, device="reference")


def values(model):
    return model.state["net.a"].tolist() + model.state["net.b"].tolist()


def test_shards_load_as_one_file_from_beside_their_index(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    assert model.state.load(tmp_path / INDEX, strict=False) == (["cache.keys"], [])
    assert values(model) == [1, 2, 3, 4, 5]


def test_the_index_chooses_between_two_copies(model):
    save_file({"net.a": np.float32([9, 9]), "net.b": np.float32([3, 4, 5])}, "2.safetensors")
    model.state.load(INDEX, ignore="cache.*")
    assert values(model) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("homes", "words"),
    [
        (HOMES | {"net.b": "3.safetensors"}, r"cannot read 3\.safetensors: No such file"),
        (HOMES | {"net.b": "1.safetensors"}, r"puts net\.b in 1\.safetensors, which does not hold it"),
        ({"net.a": "1.safetensors", "c": "2.safetensors"}, r"holds net\.b, which .*json does not list"),
        (HOMES | {"net.b": "sub/2.safetensors"}, "not the name of a file beside it"),
        (HOMES | {"net.b": 2}, "not the name of a file beside it"),
        (["1.safetensors"], "not JSON with a 'weight_map'"),
    ],
)
def test_an_index_that_is_wrong_changes_nothing(model, homes, words):
    write_index(homes)
    with pytest.raises(mlgraph.InputError, match=words):
        model.state.load(INDEX, strict=False)
    assert values(model) == [0] * 5


def test_a_fault_names_its_shard(model):
    save_file({"net.b": np.float32([3, 4])}, "2.safetensors")
    with pytest.raises(mlgraph.InputError, match=r"net\.b in 2\.safetensors is f32\[2\], but the state is"):
        model.state.load(INDEX, strict=False)


def test_an_index_is_never_overwritten(model):
    for write in model.state.save, model.state.export:
        with pytest.raises(mlgraph.InputError, match="names an index of shards"):
            write(INDEX)
    Path("p.mlg").write_text("state net = record(a=zeros([2]), b=zeros([3]))\ngraph main() { assert False }")
    assert "names an index of shards" in command(f"run p.mlg --state {INDEX}").err  # before any step is lost


def test_ignored_names_count_on_neither_side_and_the_rest_stay_strict(model):
    save_file({"a": np.float32([1, 2]), "b": np.float32([3, 4, 5]), "mask": np.ones(1)}, "other")
    rename = "net.{}".format
    with pytest.raises(mlgraph.InputError, match=r"program: the program has no net\.mask"):
        model.state.load("other", rename=rename, ignore="cache.*")
    assert model.state.load("other", rename=rename, ignore=["cache.*", "*.mask", "net.b"]) == ([], [])
    assert values(model) == [1, 2, 0, 0, 0]
    with pytest.raises(mlgraph.InputError, match="ignore takes a pattern"):
        model.state.load("other", ignore=3)


def test_an_ignored_slot_starts_afresh_and_an_ignored_state_keeps_its_draws(model):
    model.main()
    model.state.save("run")
    resumed, untouched = (mlgraph.loads(PROGRAM, device="reference", seed=1) for _ in range(2))
    resumed.state.load("run", ignore=["*.velocity", "cache.*"])
    resumed.main()
    assert values(resumed) == [-2] * 5
    assert resumed.state["cache.keys"].tolist() == untouched.state["cache.keys"].tolist()


def test_the_slots_of_an_ignored_state_are_left_out_too(model):
    model.main()
    model.state.save("run")
    wider = mlgraph.loads(PROGRAM.replace("zeros([3])", "zeros([4])"), device="reference")
    assert wider.state.load("run", ignore="net.b") == ([], [])
    wider.main()
    assert values(wider) == [-2.5] * 2 + [-1] * 4


def test_what_is_often_mistaken_for_weights_is_named(model):
    Path("pointer").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    np.savez("archive.npz", a=1)
    for path, words in {".": "the .index.json file", "pointer": "Git LFS", "archive.npz": "a zip"}.items():
        with pytest.raises(mlgraph.InputError, match=words):
            model.state.load(path)


def test_an_export_of_nothing_replaces_no_file(model):
    with pytest.raises(mlgraph.InputError, match="leaves no state to write"):
        model.state.export("1.safetensors", ignore=["cache.*", "net.*"])
    assert load_file("1.safetensors")["net.a"].tolist() == [1, 2]


def test_an_export_holds_the_declared_states_alone(model):
    model.main()
    model.state.export("out", rename={"net.a": "fc.weight"}, ignore="cache.*")
    written = {name: each.tolist() for name, each in load_file("out").items()}
    assert written == {"fc.weight": [-1, -1], "net.b": [-1, -1, -1]}
    assert safe_open("out", "numpy").metadata() == {"format": "pt"}
    with pytest.raises(mlgraph.InputError, match=r"both net\.a and net\.b in the program would be named w"):
        model.state.export("out", rename=lambda _: "w")


def test_the_starting_values_of_loaded_weights_are_not_computed(tmp_path):
    size = 5_000_000
    text = """
        state net = record(w=random_uniform([{}]), b=random_uniform([3]))
        const C = 2 * arange(3)
        graph f() {{ return net.b + C + net.w[0] }}"""
    save_file({"net.w": np.zeros(size, np.float32)}, tmp_path / "w")
    first, second = (mlgraph.loads(text.format(size), device="cpu") for _ in range(2))
    for model in first, second:
        model.state.load(tmp_path / "w", strict=False)
    first.f()  # which fills the cache, so that no compiler is measured
    tracemalloc.start()
    try:
        result, (_, peak) = second.f(), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < size
    drawn = mlgraph.loads(text.format(1), device="reference").state["net.b"]
    assert result.tolist() == (drawn + np.float32([0, 2, 4])).tolist()
