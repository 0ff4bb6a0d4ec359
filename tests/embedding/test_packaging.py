"""An installed mlgraph works away from the checkout. The slow tests fetch its dependencies afresh."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = ["run", "policy.mlg", "--steps", "2", "--device", "cpu"]


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since a build leaves files in its tree."""
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("packaging") / "source", ignore=litter)


@pytest.fixture(scope="module")
def built(source):
    """The sdist, and the wheel that is built from it."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "../dist", cwd=source)
    return {kind: next(source.glob(f"../dist/*.{end}")) for kind, end in (("wheel", "whl"), ("sdist", "gz"))}


def test_the_wheel_holds_every_file_and_runs(source, built, tmp_path):
    files = {path.relative_to(source).as_posix() for path in source.glob("mlgraph/**/*") if path.is_file()}
    with zipfile.ZipFile(built["wheel"]) as wheel:
        assert (
            {name for name in wheel.namelist() if ".dist-info/" not in name} == files >= {"mlgraph/py.typed"}
        )
        wheel.extractall(tmp_path / "site")
    shutil.copy(ROOT / "examples/policy.mlg", tmp_path)
    where = {"cwd": tmp_path, "PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path) in run(sys.executable, "-c", "import mlgraph; print(mlgraph.__file__)", **where)
    assert run(sys.executable, "-m", "mlgraph", *EXAMPLE, **where).strip()


def interpreter(version):
    candidates = sorted(Path.home().glob(f".pyenv/versions/{version}.*/bin/python"))
    found = candidates[-1] if candidates else shutil.which(f"python{version}")
    return found or pytest.skip(f"Python {version} is not installed")


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.11", "3.13"])
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_a_fresh_install_runs(kind, version, built, tmp_path):
    tools = tmp_path / "venv/bin"
    run(interpreter(version), "-m", "venv", "venv", cwd=tmp_path)
    run(tools / "pip", "install", "--no-compile", built.get(kind, f"git+{ROOT.as_uri()}"), cwd=tmp_path)
    shutil.copy(ROOT / "examples/policy.mlg", tmp_path)
    (tmp_path / "f.mlg").write_text("graph f(x: f32[4]) { return exp(x) }")
    assert run(tools / "mlgraph", *EXAMPLE, cwd=tmp_path).strip()
    assert "__global__" in run(tools / "xdsl-opt", "f.mlg", "-t", "cuda", cwd=tmp_path)
    assert '<span class="k">graph</span>' in run(tools / "pygmentize", "-f", "html", "f.mlg", cwd=tmp_path)
