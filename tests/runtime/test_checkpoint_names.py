"""Which names of a file, or of an assignment, a program's state takes."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mlgraph

f32 = np.float32
TWO = "state fc_weight: f32[2]\nstate wte: f32[2]\ngraph f() { return fc_weight + wte }"
SLOTS = """
import "parts.mlg" as parts
state w: f32[2]
graph f() {
    state w.total = zeros_like(w)
    state w.calls: i64
    parts.g(w)
    adam([w], [w])
    return w.total
}"""


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("parts.mlg").write_text("graph g(p) { if True { state p.imported = 0.0 } }")
    save_file({"fc.weight": f32([1, 2]), "wte.weight": f32([3, 4])}, "w.safetensors")


def cpu(text):
    return mlgraph.loads(text, device="cpu")


def test_loading_says_what_did_not_match():
    model = cpu(TWO)
    with pytest.raises(mlgraph.InputError, match=r"(?s)has no fc\.weight, wte\.weight.*rename="):
        model.state.load("w.safetensors", strict=False)
    unmatched = model.state.load("w.safetensors", strict=False, rename={"fc.weight": "fc_weight"})
    assert unmatched == (["wte"], ["wte.weight"])
    assert (list(model.state), model.f().tolist()) == (["fc_weight", "wte"], [1, 2])


def test_rename_takes_a_function_and_may_swap_names():
    model = cpu(TWO)
    rename = lambda name: name.replace("fc.", "fc_").removesuffix(".weight")  # noqa: E731
    assert model.state.load("w.safetensors", rename=rename) == ([], [])
    model.state.save("own")
    model.state.load("own", rename={"wte": "fc_weight", "fc_weight": "wte"})
    assert model.state["wte"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("rename", "words"),
    [
        (lambda _: "wte", r"both fc\.weight and wte\.weight in w\.safetensors would be named wte"),
        ({"fc.weight": "wte.weight"}, "would be named"),
        ({}.get, r"gives None for fc\.weight"),
        ([], "a mapping or a function"),
    ],
)
def test_a_bad_rename_is_refused(rename, words):
    with pytest.raises(mlgraph.InputError, match=words):
        cpu(TWO).state.load("w.safetensors", strict=False, rename=rename)


def test_nothing_need_match_where_one_side_is_empty():
    save_file({}, "empty")
    assert cpu(TWO).state.load("empty", strict=False) == (["fc_weight", "wte"], [])
    assert cpu("const a = 1").state.load("w.safetensors", strict=False) == ([], ["fc.weight", "wte.weight"])


def test_only_a_declared_slot_can_be_assigned_before_its_graph_is_compiled():
    for model in (cpu(SLOTS), cpu(SLOTS)):  # the second starts warm
        with pytest.raises(mlgraph.InputError, match=r"(?s)no state 'w\.typo'.*slots .* total"):
            model.state["w.typo"] = 3
        for name, value in {"w.total": [1, 2], "w.m": [0, 0], "w.t": 4, "w.imported": 5}.items():
            model.state[name] = value
        assert model.f().tolist() == [1, 2]
        assert model.state["w.t"] == model.state["w.imported"] == 5


@pytest.mark.parametrize("number", [3, np.float32(3)])
def test_a_number_fills_a_slot_before_its_graph_is_compiled_too(number):
    model = cpu(SLOTS)
    model.state["w.total"] = number
    assert model.f().tolist() == [3, 3]


def test_a_held_slot_is_not_truncated_to_fit_its_type():
    model = cpu(SLOTS)
    model.state["w.calls"] = 0.5
    with pytest.raises(mlgraph.InputError, match=r"w\.calls holds 0\.5"):
        model.f()


def test_a_checkpoint_opens_whole_in_a_program_that_lacks_its_slots():
    trainer, server = cpu(SLOTS), cpu("state w: f32[2]")
    trainer.f()
    trainer.state.save("a")
    assert server.state.load("a") == ([], [])
    server.state.save("b")
    assert Path("a").read_bytes() == Path("b").read_bytes()


def test_a_field_of_another_programs_record_is_no_slot():
    cpu("state wte = record(weight=ones([2]))\nstate fc_weight: f32[2]").state.save("other")
    assert cpu(TWO).state.load("other", strict=False) == (["wte"], ["wte.weight"])


def test_a_state_named_like_the_metadata_survives():
    first, second = (cpu("state __metadata__ = 2.0") for _ in range(2))
    first.state["__metadata__"] = 3
    first.state.save("c")
    second.state.load("c")
    assert dict(second.state) == {"__metadata__": 3}
    assert list(load_file("c")) == ["state:__metadata__"]


def test_profiling_leaves_a_held_slot_alone():
    model = cpu(SLOTS)
    model.state["w.t"] = f32(4)
    model.f.profile()
    assert model.state["w.t"] == 4
