"""Saving and loading a block at a time: the memory that they take, and what a failure leaves behind."""

import gc
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import tracemalloc
import weakref
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

import mlgraph
from mlgraph.core.elements import NUMPY_TYPES
from mlgraph.core.signature import RANDOM_POSITION, RANDOM_SEED
from mlgraph.exec.storage.checkpoint import Checkpoint, write_atomically, write_checkpoint
from mlgraph.exec.storage.files import read_array
from mlgraph.exec.storage.tensor_file import TensorFile

SIZE = 32 << 20
LARGE = "state a: f32[400000]\nstate z: i8[300000]\ngraph f() { a := a + 1; z := z + 1 }"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(model):
    generator = [model._engine.store.states[name].on_host() for name in (RANDOM_SEED, RANDOM_POSITION)]
    return repr([sorted(model.state.items()), generator])


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore:overflow")  # the longest count passes the largest f16
def test_the_safetensors_package_agrees_on_the_format():
    arrays = {
        f'{dtype} "é" {shape}': np.arange(np.prod(shape, dtype=int)).astype(numpy_type).reshape(shape).T
        for dtype, numpy_type in NUMPY_TYPES.items()
        if numpy_type.kind != "c"  # which is stored as pairs
        for shape in [(), (0, 2), (3,), (401, 333)]
    }
    write_checkpoint("ours", Checkpoint(arrays))
    save_file({name: each.copy() for name, each in arrays.items()}, "theirs.safetensors")
    for name, array in load_file("ours").items():
        assert_array_equal(array, arrays[name], strict=True)
    for name, array in arrays.items():
        assert_array_equal(read_array("theirs.safetensors", name, exact=True), array, strict=True)


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]},
        {"dtype": "F32", "shape": [-1, -2], "data_offsets": [0, 8]},
        {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]},
        {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]},
        {"dtype": "F8_E4M3", "shape": [8], "data_offsets": [0, 8]},
        {"shape": [2], "data_offsets": [0, 8]},
        [],
    ],
)
def test_a_wrong_header_is_named(entry):
    header = json.dumps({"w": entry}).encode()
    Path("bad").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(mlgraph.InputError, match=r"bad.* (is damaged|has element type F8)"):
        mlgraph.loads("state w: f32[2]", device="reference").state.load("bad")


@pytest.mark.parametrize("count", [1, 16])
def test_saving_and_loading_take_little_more_than_the_state(count):
    text = f"state w = [zeros([{SIZE // 8 // count}]) for i in range({count})]"
    text += "\ngraph f() { for p in w { state p.m = zeros_like(p); p.m[0] := p.m[0] + p[0] + 1 } }"
    model, resumed = (mlgraph.loads(text, device="cpu") for _ in range(2))
    model.f()
    assert peak_bytes(lambda: model.state.save("c")) < 0.2 * SIZE
    assert peak_bytes(lambda: model.state.load("c")) < 0.2 * SIZE
    assert peak_bytes(lambda: [resumed.state.load("c"), resumed.state.load("c"), resumed.f()]) < 1.2 * SIZE
    assert resumed.state["w.0.m"][0] == 2


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="the peak cannot be reset")
def test_no_memory_hides_in_native_code_or_a_mapped_file(compiled_device):
    def resident(field):
        return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])

    text = f"state w: f32[{SIZE // 2}]\ngraph f() {{ w[0] := w[0] + 1 }}"
    model = mlgraph.loads(text, device=compiled_device)
    model.f()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    model.state.save("c")
    model.f()
    model.state.load("c")
    assert resident("VmHWM") - before < 0.2 * 2 * SIZE
    model.f()
    assert model.state["w"][0] == 2


def test_weights_are_read_straight_into_their_state():
    save_file({"w": np.ones(SIZE // 4, np.float16)}, "w.safetensors")
    model = mlgraph.loads('state w = load("w.safetensors")', device="reference")
    assert peak_bytes(lambda: model.state.save("c")) < 1.2 * SIZE
    assert model.state["w"].sum() == SIZE // 4


@pytest.mark.parametrize("fault", ["does not fit", "given floats", "damaged", "ends within z", "written to"])
def test_a_fault_in_the_last_tensor_changes_nothing(loads, monkeypatch, fault):
    z = np.zeros(300000, np.float32 if fault == "given floats" else np.int32)
    z[-1] = 999 if fault == "does not fit" else 9
    save_file({"a": np.full(400000, 9, np.float32), "z": z}, "c")
    os.utime("c", (0, 0))
    size, read_into = os.path.getsize("c"), TensorFile.read_into

    def meddling(self, *arguments):
        read_into(self, *arguments)
        os.truncate("c", size - 1) if fault == "ends within z" else os.utime("c")

    if fault == "damaged":
        os.truncate("c", size - 1)
    elif fault in ("ends within z", "written to"):
        monkeypatch.setattr(TensorFile, "read_into", meddling)
    model = loads(LARGE)
    model.f()
    with pytest.raises(mlgraph.InputError, match=fault):
        model.state.load("c")
    model.f()
    assert all((value == 2).all() for value in model.state.values())


def test_with_no_room_for_the_old_values_nothing_changes(monkeypatch):
    model = mlgraph.loads(LARGE, device="cpu")
    model.state.save("c")
    model.f()
    monkeypatch.setattr(tempfile, "tempdir", "absent")
    with pytest.raises(mlgraph.InputError, match="TMPDIR"):
        model.state.load("c")
    assert (model.state["a"] == 1).all()


def test_ctrl_c_at_any_line_of_a_load_changes_every_state_or_none(monkeypatch):
    # Unlike a signal, a tracer can raise just before a `with` lets go, and this lock outlives the test.
    monkeypatch.setattr("mlgraph.api.engine.deep_stack", nullcontext())
    text = "state a = 0.0\nstate b = 0.0\ngraph f() { adam([a], [random_normal([])]) }"
    save_file(
        {name: np.array(7, np.float32) for name in ("a", "a.m", "b", "b.velocity")},
        "c",
        {"mlgraph.random_seed": "5", "mlgraph.random_position": "6"},
    )
    model = mlgraph.loads(text, device="cpu")
    model.f()
    model.state.save("start")
    before, outcomes, previous = contents(model), [], sys.gettrace()

    def interrupt(frame, event, _):
        if "mlgraph" not in frame.f_globals["__name__"]:
            return None
        if event == "line" and next(lines) == len(outcomes):
            raise KeyboardInterrupt
        return interrupt

    while True:
        model.state.load("start")
        lines = itertools.count()
        try:
            sys.settrace(interrupt)
            model.state.load("c")
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous)
        outcomes.append(contents(model))
    assert set(outcomes) == {before, contents(model)}


def start_writer(stop):
    """A process that gets this signal when its draft is written, and not yet renamed."""
    script = f"""
import os
from mlgraph.exec.storage.checkpoint import write_atomically
os.fsync = lambda _: os.kill(os.getpid(), {stop.value})
write_atomically("out", b"theirs")"""
    return subprocess.Popen([sys.executable, "-c", script])


def test_a_dead_writers_draft_is_removed_and_a_live_ones_is_kept():
    with start_writer(signal.SIGSTOP) as live:
        try:
            os.waitpid(live.pid, os.WUNTRACED)
            (draft,) = os.listdir()
            os.utime(draft, (0, 0))
            start_writer(signal.SIGKILL).wait()
            assert len(os.listdir()) == 2
            write_atomically("out", b"ours")
            assert sorted(os.listdir()) == [draft, "out"]
        finally:
            live.send_signal(signal.SIGCONT)
    assert (os.listdir(), Path("out").read_bytes()) == (["out"], b"theirs")


def test_a_dead_writers_draft_is_removed_by_a_save_under_another_name():
    start_writer(signal.SIGKILL).wait()
    write_atomically("next", b"")
    assert os.listdir() == ["next"]


def test_a_draft_whose_lock_may_not_show_is_removed_only_when_it_is_old():
    old, fresh = [".out.00000000-0123abcd.part", ".out.0123abcd.part"], [".out.00000000-89abcdef.part"]
    unrelated = [".other.0123abcd.part", ".out.notes.part", "out.part"]
    for name in old + fresh + unrelated:
        Path(name).touch()
        os.utime(name, None if name in fresh else (0, 0))
    write_atomically("out", b"")
    assert set(os.listdir()) == {"out", *fresh, *unrelated}


def test_a_dropped_model_is_freed_at_once_and_leaves_no_fork_hook(compiled_device, monkeypatch):
    def memory_of_a_model():
        model = mlgraph.loads(LARGE, device=compiled_device)
        model.f(), model.f()
        return weakref.ref(model._engine.store.states["a"])

    memory_of_a_model()
    hooks = []
    monkeypatch.setattr(os, "register_at_fork", lambda **hook: hooks.append(hook))
    gc.disable()
    try:
        assert (memory_of_a_model()(), hooks) == (None, [])
    finally:
        gc.enable()
