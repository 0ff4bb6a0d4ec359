import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from commands import Terminal, in_new_process, mlgraph, succeeds, words_of
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

from mlgraph.cli import COMMANDS

PROGRAM = """
const SCALE = 2
const PAD = 1
state count: i64
state w = random_normal([3])
graph double(x: f32[N]) { return SCALE * x }
graph main(x: f32[N]) { return double(x) }
graph anything(x, mode="plain") { return x if mode == "plain" else -x }
graph shapes(x: f32[B, 2], y: i32[B + PAD]) { return x.shape[0], y.shape[0], max(y) }
graph product(a: sparse f32[M, K], x: f32[K]) { return a @ x }
graph nest() { return 1, [2.0, "text"], None }
graph quiet() { count := count + 1 }
graph weights() { return w }
graph train() {
    count := count + 1
    assert count != 1000000007, "it went too far"
    adam(w, grad(sum((w - random_normal([3])) ** 2), w), lr=0.1)
    return count
}
graph forever() { count := count + 1; while count > 3 { count := count * 3 % 5 + 4 } }
kernel spin() -> (y: f32) { c "for (volatile int on = 1; on;) {}" }
graph stuck() { return spin() }
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLGRAPH_DEVICE", "reference")
    Path("p.mlg").write_text(PROGRAM)
    x = np.float32([1, 2, 3])
    np.save("x.npy", x)
    np.savez("data.npz", x=x, y=-x)
    save_file({"w": x, "b": x[:1]}, "w.safetensors")
    matrix = scipy.sparse.csr_array(np.float32([[0, 1, 0], [2, 0, 1]]))
    scipy.io.mmwrite("a.mtx", matrix)
    scipy.sparse.save_npz("a.npz", matrix)


@pytest.mark.parametrize(
    ("words", "printed"),
    [
        ("x=[1,2,3]", "[2. 4. 6.]"),
        ("'x=[-1e1, inf, -inf, nan]'", "[-20.  inf -inf  nan]"),
        ("x=[]", "[]"),
        ("x=x.npy", "[2. 4. 6.]"),
        ("x=data.npz:y", "[-2. -4. -6.]"),
        ("double --seed -1 x=w.safetensors:w -D SCALE=-1 N=3", "[-1. -2. -3.]"),
        ("x=[1,1,1] -DSCALE=x.npy", "[1. 2. 3.]"),
        ("anything x=3", "3"),
        ("anything x=2.5 mode=minus", "-2.5"),
        ("shapes x=random y=random B=50", "50\n51\n1"),
        ("shapes x=f32[70,2] y=random", "70\n71\n1"),
        ("shapes x=f32[B,2] y=[4,9] B=1", "1\n2\n9"),
        ("product a=a.mtx x=x.npy", "[2. 5.]"),
        ("product a=a.npz x=x.npy", "[2. 5.]"),
        ("product a=random x=[nan,nan] M=3", "[nan nan nan]"),
        ("nest", "1\n2.0\ntext"),
        ("quiet", ""),
        ("train --steps 3 --set count=10", "13"),
        ("weights --set w=x.npy", "[1. 2. 3.]"),
        ("weights --set w=0.5", "[0.5 0.5 0.5]"),
    ],
)
def test_values(words, printed):
    assert succeeds(f"run p.mlg {words}").strip() == printed


def test_it_runs_on_each_device(device):
    assert succeeds(f"run p.mlg x=[1,2] --device {device} --threads 1") == "[2. 4.]\n"
    assert succeeds(f"run p.mlg product a=a.mtx x=x.npy --device {device} --steps 3") == "[2. 5.]\n"


def test_random_values_follow_the_seed():
    for words in ("anything x=f64[4]", "weights --set w=random"):
        first, again, other = (succeeds(f"run p.mlg {words} --seed {seed}") for seed in (1, 1, 2))
        assert first == again != other


def test_the_default_graph_is_the_one_that_no_other_calls():
    Path("one.mlg").write_text("graph inner() { return 1 }\ngraph outer() { return inner() + 1 }")
    Path("two.mlg").write_text("graph a() { return 1 }\ngraph b() { return 2 }")
    assert succeeds("run one.mlg") == "2\n"
    assert "name one after the file: a, b" in mlgraph("run two.mlg").err


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "commands:"),
        ("rnu", 2, "did you mean 'run'"),
        ("p.mlg", 2, "mlgraph run p.mlg"),
        ("run", 2, "FILE"),
        ("run p.mlg --bogus", 2, "--bogus"),
        ("run p.mlg --steps -1", 2, "0 or more"),
        ("run p.mlg --threads 0", 2, "1 or more"),
        ("run p.mlg --device cuda", 2, "write 'gpu'"),
        ("run p.mlg x=[1, 2]", 2, "in quotes"),
        ("run p.mlg x=1 x=2", 2, "twice"),
        ("run p.mlg x=[1] -D SCALE", 2, "CONST=VALUE"),
        ("run p.mlg x=[1] -o out.txt", 2, ".npy"),
        ("run p.mlg train -o s.safetensors --state s.safetensors", 2, "would replace"),
        ("run p.mlg train --profile --check-nan", 2, "cannot go with"),
        ("compile p.mlg N=1 --emit c -o p.mlg", 2, "would replace"),
        ("compile p.mlg N=1 --emit llvm", 2, "lowered"),
        ("run none.mlg", 1, "cannot read none.mlg"),
        ("run p.mlg duoble", 1, "did you mean 'double'"),
        ("run p.mlg", 1, "x=random N=64"),
        ("run p.mlg x=random", 1, "add N=64"),
        ("run p.mlg x=[1] N=2", 1, "makes N 1"),
        ("run p.mlg x=random N=-2", 1, "whole number"),
        ("run p.mlg x=[1] SCALE=3", 1, "-D SCALE=3"),
        ("run p.mlg x=[1] w=3", 1, "--set w=3"),
        ("run p.mlg x=[1] -D SCAEL=3", 1, "did you mean 'SCALE'"),
        ("run p.mlg x=[1] -D SCALE=random", 1, "cannot be random"),
        ("run p.mlg x=[1] --disable nothing", 1, "no optional pass"),
        ("run p.mlg x=[1,2", 1, "cannot read the value of 'x'"),
        ("run p.mlg x=[[1],[2,3]]", 1, "differ in length"),
        ("run p.mlg x=[[1]]", 1, "must be f32[N]"),
        ("run p.mlg x=randon", 1, "did you mean 'random'"),
        ("run p.mlg x=data.csv", 1, ".npy"),
        ("run p.mlg x=gone.npy", 1, "No such file"),
        ("run p.mlg x=data.npz", 1, "it holds x, y"),
        ("run p.mlg x=f8[2]", 1, "not an element type"),
        (f"run p.mlg x=f32[{'1,' * 70}]", 1, "70 axes"),
        ("run p.mlg x=f32[-2]", 1, "not a size"),
        ("run p.mlg x=f32[99999999999999]", 1, "too large"),
        ("run p.mlg anything x=random", 1, "x=f32[64,16]"),
        ("run p.mlg train --set ww=1", 1, "its states are count, w"),
        ("run p.mlg train --set w=[1,2]", 1, "f32[3]"),
        ("run p.mlg train --state gone/s.safetensors", 1, "does not exist"),
        ("run p.mlg train --state .", 1, "it is a folder"),
        ("run p.mlg nest -o out.npy", 1, "2 results"),
        ("run p.mlg quiet -o out.npy", 1, "no tensor"),
    ],
)
def test_mistakes(line, status, message):
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    done = mlgraph(line)
    assert (done.status, done.out) == (status, "")
    assert message in done.err
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command):
    assert f"for example:\n  mlgraph {command}" in succeeds(f"{command} --help")
    assert command in succeeds("--help")


def test_results_go_to_files():
    assert succeeds("run p.mlg x=x.npy -o out.npy") == ""
    assert_array_equal(np.load("out.npy"), np.float32([2, 4, 6]), strict=True)
    for name, read in (("out.npz", np.load), ("out.safetensors", load_file)):
        succeeds(f"run p.mlg nest -o {name}")
        assert {key: value.item() for key, value in read(name).items()} == {"result.0": 1, "result.1.0": 2}


def test_resuming_in_a_new_process_gives_the_same_bits(device):
    train = f"run p.mlg train --device {device} --state"
    succeeds(f"{train} whole.safetensors --steps 6")
    succeeds(f"{train} parts.safetensors --steps 2")
    assert in_new_process(f"{train} parts.safetensors --steps 4").out == "6\n"
    whole, parts = load_file("whole.safetensors"), load_file("parts.safetensors")
    assert set(whole) == {"count", "w", "w.m", "w.v", "w.t"}
    assert {name: each.tobytes() for name, each in whole.items()} == {
        name: each.tobytes() for name, each in parts.items()
    }


def test_set_comes_after_the_checkpoint():
    succeeds("run p.mlg train --steps 2 --state s.safetensors")
    assert succeeds("run p.mlg train --state s.safetensors --set count=50") == "51\n"


@pytest.mark.parametrize("name", ["x.npy", "w.safetensors", "empty", "slot.safetensors"])
def test_a_checkpoint_that_does_not_load_is_left_alone(name):
    Path("empty").touch()
    save_file({"count": np.array(1), "w": np.zeros(3, "f"), "w.m": np.zeros(4, "f")}, "slot.safetensors")
    before = Path(name).read_bytes()
    done = mlgraph(f"run p.mlg train --state {name}")
    assert done.status == 1
    assert not re.search("strict=|rename=", done.err)
    assert Path(name).read_bytes() == before


def test_the_steps_before_a_failure_are_saved():
    done = mlgraph("run p.mlg train --steps 9 --set count=1000000004 --state s.safetensors")
    assert done.status == 1
    assert "p.mlg:16:5: error: it went too far (at step 3 of 9)" in done.err
    assert load_file("s.safetensors")["count"] == 1000000006


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_saves_whole_steps(stop):
    line = "run p.mlg train --device cpu --steps 1000000000 --state s.safetensors"
    with Terminal(words_of(line)) as terminal:
        drawn = terminal.read_until(" left")
        terminal.process.send_signal(stop)
        text = terminal.read_until()
        assert terminal.process.wait() == 128 + stop
    assert re.search(r"step [\d,]+/1,000,000,000  \d", drawn)  # with the latest result
    steps = int(re.search(r"interrupted after ([\d,]+) of", text)[1].replace(",", ""))
    saved = load_file("s.safetensors")
    assert saved["count"] == saved["w.t"] == steps > 0


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_abandons_an_endless_step_and_saves_those_before(stop):
    with Terminal(words_of("run p.mlg forever --device cpu --steps 9 --state s.safetensors")) as terminal:
        terminal.read_until("step 3/9")
        terminal.process.send_signal(stop)
        assert "interrupted after 3 of 9" in terminal.read_until()
        assert terminal.process.wait(60) == 128 + stop
    assert load_file("s.safetensors")["count"] == 3


def test_no_output_replaces_a_file_that_the_program_reads():
    save_file({"w": np.ones(2, np.float32)}, "w.safetensors")
    Path("part.mlg").write_text('state w = load("w.safetensors", "w")')
    Path("whole.mlg").write_text('import "part.mlg" as part\ngraph main() { return part.w }')
    before = [Path(name).read_bytes() for name in ("w.safetensors", "part.mlg")]
    for line in ["run whole.mlg -o w.safetensors", "compile whole.mlg --emit c -o part.mlg"] * 2:
        assert "would replace" in mlgraph(line).err
    assert "would replace" in mlgraph("explain whole.mlg --html part.mlg").err
    assert [Path(name).read_bytes() for name in ("w.safetensors", "part.mlg")] == before


def test_a_second_interrupt_ends_a_kernel_that_never_would():
    with Terminal(words_of("run p.mlg stuck --device cpu --state s.safetensors")) as terminal:
        terminal.read_until("step 0/1")
        terminal.process.send_signal(signal.SIGINT)
        terminal.read_until("press Ctrl-C again")
        terminal.process.send_signal(signal.SIGINT)
        assert terminal.process.wait(60) == 130
    assert not list(Path().glob("*s.safetensors*"))


def test_a_warm_run_imports_no_compiler():
    line = "run p.mlg train --device cpu --steps 2"
    cold, warm = (in_new_process(line, PYTHONPROFILEIMPORTTIME="1") for _ in range(2))
    assert warm.out == "2\n"
    assert "xdsl" in cold.err
    assert not re.findall(r"\| +(xdsl|lark|rich|cupy|scipy|shutil|tempfile)\b", warm.err)


def test_a_closed_pipe_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(words_of("run p.mlg nest"), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_an_error():
    with open("/dev/full", "w") as full:
        done = subprocess.run(words_of("run p.mlg nest"), stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "error: cannot write the output: No space left on device\n")
