from pathlib import Path

import pytest
from commands import in_new_process, mlgraph, succeeds

from mlgraph.api.model import IR_STAGES

PROGRAM = '''
kernel twice(x: f32[N]) -> (y: f32[N]) { c """for (long long i = 0; i < N; i++) y[i] = 2 * x[i];""" }
graph inner(x) { return tanh(x) }
graph main(x: f32[B, 4]) { return grad(sum(inner(x)), x) }
graph mixed(x: f32[100000]) { return exp(twice(x + 1)) }
graph nothing() { }
graph stored(a: sparse f32[9, 9]) { return sum(a.values) }
'''


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.mlg").write_text(PROGRAM)


@pytest.mark.parametrize(("target", "language"), [("cpu", "c"), ("gpu", "cuda")])
def test_every_stage_compiles_on_to_the_same_source(target, language):
    compile_ = f"compile p.mlg B=8 --device {target} --emit"
    source = succeeds(f"{compile_} {language}")
    assert "tanh" in source
    for stage in IR_STAGES:
        assert succeeds(f"{compile_} {stage} -o p.mlir") == ""
        assert succeeds(f"opt p.mlir -t {language}") == source


def test_a_size_with_a_bound_needs_no_value_where_nothing_runs():
    source = succeeds("compile p.mlg --bound B=8 --device cpu --emit c")
    assert source == succeeds("compile p.mlg B=3 --bound B=8 --device cpu --emit c")
    for stage in IR_STAGES:
        succeeds(f"compile p.mlg --bound B=8 --device cpu --emit {stage} -o p.mlir")
        assert succeeds("opt p.mlir -t c") == source
    assert "at the bounds: B <= 8" in succeeds("explain p.mlg --bound B=8")
    assert "nothing gives B" in mlgraph("compile p.mlg --bound B=8 --emit stablehlo").err


def test_a_language_that_the_device_lacks_comes_from_the_other_target():
    c, cuda = (
        succeeds(f"compile p.mlg B=8 {words}")
        for words in ("--device cpu --emit c", "--device gpu --emit cuda")
    )
    assert "__global__" in cuda
    assert succeeds("compile p.mlg B=8 --emit cuda") == cuda
    assert succeeds("compile p.mlg B=8 --emit c --device gpu") == c
    for device, language, source in (("cpu", "cuda", cuda), ("gpu", "c", c)):
        succeeds(f"compile p.mlg B=8 --device {device} --emit optimized -o early.mlir")
        succeeds(f"compile p.mlg B=8 --device {device} --emit fused -o late.mlir")
        assert succeeds(f"opt early.mlir -t {language}") == source
        assert "already placed" in mlgraph(f"opt late.mlir -t {language}").err


def test_a_mixed_plan_gives_each_language_its_own_part():
    c, cuda = (succeeds(f"compile p.mlg mixed --device gpu --emit {each}") for each in ("c", "cuda"))
    assert c.count("void **buffers, i64 task) {") == 1
    assert "y[i] = 2 * x[i]" in c
    assert "y[i] = 2 * x[i]" not in cuda


def test_no_kernels_is_said():
    assert "No kernel" in succeeds("compile p.mlg nothing --emit c")


def test_a_graph_that_counts_stored_values_needs_a_matrix():
    assert "a type alone is not enough" in mlgraph("compile p.mlg stored --emit c").err
    assert "f32[81]" in succeeds("compile p.mlg stored a=random --emit tensor")


def test_ptx():
    pytest.importorskip("cupy")
    assert ".entry" in succeeds("compile p.mlg B=8 --emit ptx")


def test_opt_runs_the_named_passes_on_a_pipe():
    ir = succeeds("compile p.mlg B=8 --emit tensor")
    inlined = in_new_process("opt -p mlg-inline", ir).out
    assert "mlg_tensor.call" in ir
    assert "mlg_tensor.call" not in inlined
    assert "mlg_tensor.grad" in inlined
    Path("p.mlir").write_text(ir)
    assert "mlg_tensor.call" in succeeds("opt p.mlir -p inline --disable mlg-inline")
    assert "mlg_kernel" in succeeds("opt p.mlir -p mlg-advance{to=fused}")
    assert '"mlg_tensor.call"(' in succeeds("opt p.mlir --generic")


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("p.mlir -p mlg-inlien", 2, "did you mean 'mlg-inline'"),
        ("p.mlir -p mlg-inline{x=1}", 2, "cannot read"),
        ("p.mlir -p mlg-fuse", 1, "works on the placed stage"),
        ("p.mlg", 1, "--emit tensor"),
        ("gone.mlir", 1, "cannot read gone.mlir"),
        ("bad.mlir", 1, "bad.mlir:2:"),
        ("binary.mlir", 1, "not UTF-8"),
    ],
)
def test_opt_mistakes(words, status, message):
    succeeds("compile p.mlg B=8 --emit tensor -o p.mlir")
    Path("bad.mlir").write_text("builtin.module {\n  what is this\n}")
    Path("binary.mlir").write_bytes(b"ML\xefR")
    done = mlgraph(f"opt {words}")
    assert done.status == status
    assert message in done.err
