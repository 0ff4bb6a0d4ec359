"""Following docs/extending.md works: its files and diffs are applied to a copy of the source, and run."""

import os
import shutil
import subprocess
import sys

import pytest
from pages import ROOT, examples_in

DIFFS = {
    "function.diff": "mlgraph/dialects/elementwise.py",
    "test.diff": "tests/ops/op_table.py",
    "import.diff": "mlgraph/transforms/implement/__init__.py",
    "implementation.diff": "mlgraph/transforms/implement/__init__.py",
}
NEW_FILES = {"smoothing.mlg": "mlgraph/frontend/library", "smoothing.py": "mlgraph/transforms/implement"}

FUNCTION = """
import numpy as np, mlgraph
from scipy.special import digamma, gamma
x = np.linspace(0.5, 4, 8, dtype=np.float32)
for device in ("reference", "cpu", "emulator"):
    y, dx = mlgraph.loads("graph f(x) { y = gamma(x); return y, grad(sum(y), x) }", device=device).f(x)
    np.testing.assert_allclose([y, dx], [gamma(x), gamma(x) * digamma(x)], rtol=1e-6)
"""

COMPOSITE = """
import numpy as np, mlgraph
TEXT = '''
graph plain(x) { return smooth(x, 0.5) }
graph f(x) {
    y = x
    for pass_ in range(2) { y = smooth(y, 0.5) }
    first = grad(sum(y * y), x)
    return y, first, grad(sum(first), x)
}'''
x = np.random.default_rng(0).normal(size=(5, 30))
lag = np.arange(30) - np.arange(30)[:, None]
twice = np.linalg.matrix_power(np.triu(0.5**lag), 2)
hessian = 2 * twice @ twice.T
expected = x @ twice, x @ hessian, np.ones_like(x) @ hessian
for device in ("reference", "cpu", "emulator"):
    for disable in ([], ["smooth-rows"]):
        model = mlgraph.loads(TEXT, device=device, disable=disable)
        np.testing.assert_allclose(model.f(x), expected, rtol=1e-10)
        if device != "reference":
            report = model.plain.explain(x).to_dict()
            assert len(report["loops"]) == len(disable) and (disable or report["launches"] == 1), report
"""


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    checkout = tmp_path_factory.mktemp("guide")
    for folder in ("mlgraph", "tests"):
        shutil.copytree(ROOT / folder, checkout / folder)
    blocks = {
        each.options.get("file"): each.text for each in examples_in((ROOT / "docs/extending.md").read_text())
    }
    for name, folder in NEW_FILES.items():
        (checkout / folder / name).write_text(blocks[name])
    for diff, name in DIFFS.items():
        context, *added = (line[1:] for line in blocks[diff].splitlines(keepends=True))
        text = (checkout / name).read_text()
        assert text.count(context) == 1, f"{name} no longer has the line that the guide shows"
        (checkout / name).write_text(text.replace(context, context + "".join(added)))
    return checkout


def run_in(checkout, program):
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    subprocess.run([sys.executable, "-c", program], cwd=checkout, env=environment, check=True)


def test_a_new_function_runs_and_differentiates_on_every_device(checkout):
    run_in(checkout, FUNCTION)


def test_a_new_composite_runs_in_one_kernel_and_differentiates_twice(checkout):
    run_in(checkout, COMPOSITE)
