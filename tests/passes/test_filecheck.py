"""Runs each `.mlir` file here through the passes on its RUN line, and checks what comes out."""

import re
import shlex
from pathlib import Path

import pytest
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options

from mlgraph.cli import main
from mlgraph.transforms.pipeline import PASSES

FILES = sorted(Path(__file__).parent.glob("*.mlir"))


def options_in(file):
    return shlex.split(re.search(r"// RUN: mlgraph opt %s (.*) \| filecheck %s", file.read_text())[1])


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_pass(file, tmp_path):
    output = tmp_path / "output"
    assert main(["opt", str(file), *options_in(file), "-o", str(output)]) == 0
    output.write_text(re.sub(r" loc\(.*", "", output.read_text()))
    options = parse_argv_options(["filecheck", str(file), "--input-file", str(output)])
    assert Matcher.from_opts(options).run() == 0, output.read_text()


def test_every_pass_has_a_file():
    texts = [file.read_text() for file in Path(__file__).parents[1].rglob("*.mlir")]
    assert set(PASSES) <= {name for text in texts for name in re.findall(r"mlg-[a-z-]+", text)}
