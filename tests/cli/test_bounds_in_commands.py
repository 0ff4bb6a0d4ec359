"""`run` and `check` on programs with run-time sizes."""

from pathlib import Path

import numpy as np
import pytest
from commands import mlgraph, succeeds


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.mlg").write_text("graph main(x: i64[B <= 4]) { return x[x > 1] }")
    Path("parts.mlg").write_text("graph main(x: f32[B]) { return split(x, B) }")


def test_results_are_printed_and_saved_in_their_true_shapes():
    assert succeeds("run p.mlg x=[3,1,2] --device reference") == "[3 2]\n"
    succeeds("run p.mlg x=[3,1,2] --device reference -o y.npy")
    assert np.load("y.npy").tolist() == [3, 2]


@pytest.mark.parametrize("command", ["run p.mlg x=[1,2,3] --bound B=2", "check p.mlg B=3 --bound B=2"])
def test_a_size_past_its_bound_is_refused(command):
    assert "makes B 3, which is past its bound of 2" in mlgraph(command).err


def test_check_sees_the_program_that_a_call_would_compile():
    assert "no errors" in mlgraph("check parts.mlg").err
    assert "the size B is known only at run time" in mlgraph("check parts.mlg --bound B=8").err
