"""Short ways to state what a program gives, or why it is refused."""

import numpy as np
import pytest

import mlgraph

ARGUMENTS = np.float32([1, 2, 3]), np.int64(1)


def program_of(snippet):
    """A snippet is the body of `main(x, i)`, after any declarations and a `§`."""
    declarations, _, body = snippet.rpartition("§")
    return f"{declarations}\ngraph main(x, i) {{\n{body}\n}}"


def plain(value):
    """Results as nested lists of Python numbers."""
    if isinstance(value, tuple | list):
        return [plain(each) for each in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def run(snippet, device="reference", **options):
    return mlgraph.loads(program_of(snippet), device, **options).main(*ARGUMENTS)


def check_all(cases, device):
    """Compile every body into one program, which is far quicker than one program for each."""
    graphs = [f"graph case{number}(x, i) {{\n{body}\n}}\n" for number, body in enumerate(cases)]
    calls = "".join(f"case{number}(x, i), " for number in range(len(cases)))
    results = run(f"{''.join(graphs)}§return {calls}", device)
    for (body, expected), actual in zip(cases.items(), plain(results), strict=True):
        assert actual == expected, f"{body}\ngives {actual}, not {expected}"


def check_error(error, program, words):
    """The error is on the line marked `#!`, or if none is, on the last line of the body."""
    lines = program.split("\n")
    line = next((number for number, text in enumerate(lines, 1) if "#!" in text), max(1, len(lines) - 1))
    assert error.place and error.place.line == line, str(error)
    assert error.source_line == lines[line - 1]
    for each in words.split(" ... "):
        assert each in f"{error.message} {error.hint}", str(error)


def refused(snippet, words, kind=mlgraph.CompileError, device="reference"):
    """`words` are the parts of the message and the hint that matter, with ` ... ` between them."""
    with pytest.raises(kind) as caught:
        run(snippet, device)
    check_error(caught.value, program_of(snippet), words)
    return caught.value


def each_of(cases):
    """Parametrises a test of `(snippet, expected)` by a dictionary."""
    names = [" ".join(each.split())[:60] for each in cases]
    return pytest.mark.parametrize(("snippet", "expected"), cases.items(), ids=names)
