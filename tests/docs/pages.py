"""Finds the examples in a Markdown page and runs them. docs/extending.md describes the fences."""

import contextlib
import doctest
import io
import math
import os
import re
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import mlgraph
from mlgraph.api.bounds import bounds_of
from mlgraph.api.model import engine_of
from mlgraph.dialects import parse_module, verify_module

ROOT = Path(__file__).parents[2]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("spec/**/*.md")])
NOT_RUN = {"sh", "text", "c", "cuda", "toml", "json", "diff", "lark"}
_TOKEN = re.compile(r"\.\.\.|\d+\.(?!\.\.)\d*(?:e[-+]?\d+)?|\w+|\S")
_DECIMAL = re.compile(r"\d+\.\d*(e[-+]?\d+)?")


@dataclass
class Example:
    line: int
    language: str
    options: dict
    text: str
    expected: str | None = None


def examples_in(text):
    examples = []
    for token in MarkdownIt().parse(text):
        if token.type != "fence":
            continue
        language, *words = token.info.split() or [""]
        if language == "output":
            assert examples and examples[-1].expected is None, f"line {token.map[0] + 1}: output of what?"
            examples[-1].expected = token.content
        else:
            options = {name: value for name, _, value in (word.partition("=") for word in words)}
            examples.append(Example(token.map[0] + 1, language, options, token.content))
    return examples


def matches(expected, actual):
    """White space is free, `...` stands for anything, and decimals agree to about three digits."""
    found = _TOKEN.findall(actual)
    positions = {0}
    for token in _TOKEN.findall(expected):
        if token == "...":
            positions = set(range(min(positions, default=len(found) + 1), len(found) + 1))
        else:
            positions = {at + 1 for at in positions if at < len(found) and _agree(token, found[at])}
    return len(found) in positions


def _agree(wanted, found):
    if _DECIMAL.fullmatch(wanted) and _DECIMAL.fullmatch(found):
        return math.isclose(float(wanted), float(found), rel_tol=1e-3, abs_tol=1e-6)
    return wanted == found


def shown(result):
    """What a graph returned, one result after another."""
    if isinstance(result, tuple):
        return "".join(map(shown, result))
    return "" if result is None else f"{result!s}\n"


class Runner:
    """Runs the examples of one page in order, in the working directory."""

    def __init__(self):
        self._namespace = {"__name__": "__main__"}
        for folder in ("examples", "benchmarks"):
            shutil.copytree(ROOT / folder, folder, ignore=shutil.ignore_patterns("__pycache__"))

    def check(self, example):
        if name := example.options.get("file"):
            Path(name).write_text(example.text, encoding="utf-8")
        needs = example.options.get("needs")
        if example.language in NOT_RUN or "fragment" in example.options or (needs and not find_spec(needs)):
            return
        actual = self.output_of(example)
        if example.expected is not None:
            _require_match(example.expected, actual)

    def output_of(self, example):
        run = getattr(self, f"_{example.language}", None)
        assert run, f"'{example.language}' is not a language that the tests know"
        if "error" not in example.options:
            return run(example)
        with pytest.raises(mlgraph.Error) as caught:
            run(example)
        return f"{caught.value}\n"

    def _mlg(self, example):
        name = example.options.get("file", "example.mlg")
        Path(name).write_text(example.text, encoding="utf-8")
        model = mlgraph.load(name)
        graphs = engine_of(model).source.outline.graphs
        if example.expected is not None and graphs.get("main") == ():
            return shown(model.main())
        for graph, parameters in graphs.items():
            unbounded = {n for x in parameters for n in x.shape if isinstance(n, str)} - set(
                bounds_of(parameters)
            )
            if all(each.dtype for each in parameters) and not unbounded:
                getattr(model, graph).emit("optimized")
        return shown(model.main()) if "error" in example.options and graphs.get("main") == () else ""

    def _mlir(self, example):
        module = parse_module(example.text, example.options.get("file", "example.mlir"))
        verify_module(module)
        return "" if example.expected is None else shown(mlgraph.from_module(module).main())

    def _python(self, example):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(example.text, f"<example at line {example.line}>", "exec"), self._namespace)
        return printed.getvalue()

    def _pycon(self, example):
        for each in doctest.DocTestParser().get_examples(example.text):
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                try:
                    exec(compile(each.source, "<example>", "single"), self._namespace)
                except Exception as error:
                    if each.exc_msg is None:
                        raise
                    print(f"{type(error).__name__}: {error}")
            _require_match(f"... {each.exc_msg}" if each.exc_msg else each.want, printed.getvalue())

    def _console(self, example):
        commands = re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", example.text, re.MULTILINE)
        assert commands, "a console block holds commands that start with '$ '"
        environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        for command, expected in commands:
            done = subprocess.run(
                ["bash", "-c", command],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
            )
            assert done.returncode == 0 or "error" in expected, f"{command} failed:\n{done.stdout}"
            if expected.strip():
                _require_match(expected, done.stdout)


def _require_match(expected, actual):
    if not matches(expected, actual):
        indented = [textwrap.indent(each, "    ") for each in (expected, actual)]
        raise AssertionError("the page says\n{}\nbut the example gives\n{}".format(*indented))
