"""Following the guide to a new elementwise function works: one row of source, and one row of tests."""

import os
import shutil
import subprocess
import sys

from pages import ROOT, examples_in

FILES = {"function.diff": "mlgraph/dialects/elementwise.py", "test.diff": "tests/ops/op_table.py"}
PROGRAM = """
import numpy as np, mlgraph
x = np.linspace(-3, 3, 7, dtype=np.float32)
for device in ("reference", "cpu", "emulator"):
    y, slope = mlgraph.loads("graph f(x) { y = arctan(x); return y, grad(sum(y), x) }", device=device).f(x)
    np.testing.assert_allclose([y, slope], [np.arctan(x), 1 / (1 + x * x)], rtol=1e-6)
"""


def follow_the_guide(checkout):
    for folder in ("mlgraph", "tests"):
        shutil.copytree(ROOT / folder, checkout / folder)
    diffs = {
        each.options.get("file"): each.text for each in examples_in((ROOT / "docs/extending.md").read_text())
    }
    for diff, name in FILES.items():
        context, *added = (line[1:] for line in diffs[diff].splitlines(keepends=True))
        text = (checkout / name).read_text()
        assert text.count(context) == 1, f"{name} no longer has the line that the guide shows"
        (checkout / name).write_text(text.replace(context, context + "".join(added)))


def test_a_new_function_runs_and_differentiates_on_every_device(tmp_path):
    follow_the_guide(tmp_path)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, check=True)
