"""MLIR's own parser reads every stage of every example, and we read what it prints: `make test-mlir`."""

import subprocess
import sys
from pathlib import Path

import pytest
from xdsl.context import Context

import mlgraph
from mlgraph.api.model import engine_of
from mlgraph.api.sizes import size_names, sized_type
from mlgraph.dialects import parse_module, print_module, verify_module
from mlgraph.transforms import STAGES, Advance

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PROGRAMS = sorted(
    [*ROOT.glob("examples/**/*.mlg"), *ROOT.glob("examples/**/*.onnx"), *ROOT.glob("benchmarks/*.mlg")]
)


def modules_of(path):
    """The tensor stage of each graph that no other calls, and whose parameters have types."""
    model = mlgraph.load(path, device="cpu")
    source = engine_of(model).source
    for graph in source.outline.entry_points:
        parameters = [each for each in source.outline.graphs[graph] if not each.optional]
        if all(each.dtype for each in parameters):
            sizes = dict.fromkeys(size_names(parameters), 64)
            types = {each.name: sized_type(source, graph, each, sizes) for each in parameters}
            yield parse_module(getattr(model, graph).emit("tensor", **types))


def through_iree(text):
    tool = Path(sys.executable).with_name("iree-opt")
    flags = ["--allow-unregistered-dialect", "--mlir-print-op-generic", "--mlir-print-debuginfo"]
    done = subprocess.run(
        [tool, *flags, "--mlir-print-local-scope"], input=text, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[:2000]
    return done.stdout


@pytest.mark.parametrize("target", ["cpu", "gpu"])
@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_every_stage_survives(path, target):
    modules = list(modules_of(path))
    if not modules:
        pytest.skip("the file is a library: it has no graph with typed parameters")
    for module in modules:
        for stage in STAGES:
            Advance(stage, target).apply(Context(), module)
            again = parse_module(through_iree(print_module(module, generic=True)))
            verify_module(again)
            assert again.is_structurally_equivalent(module), stage
