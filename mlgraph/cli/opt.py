"""`mlgraph opt`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from mlgraph.api import compiler
from mlgraph.api.source import compiling
from mlgraph.cli import UsageError
from mlgraph.cli.options import add_disable_option, comma_separated
from mlgraph.cli.output import require_writable, write_text
from mlgraph.errors import InputError, did_you_mean


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", nargs="?", default="-", metavar="FILE.mlir", help="IR of any stage (default: standard input)")
    add(
        "-p",
        dest="passes",
        type=comma_separated,
        action="extend",
        default=[],
        metavar="PASS,PASS",
        help=f"run these, in order: {', '.join(compiler.PASSES)}",
    )
    add("-t", dest="language", choices=("c", "cuda"), help="run the passes that remain, and print source")
    add("-o", dest="output", metavar="OUT", help="write to a file")
    add("--generic", action="store_true", help="print MLIR's generic form")
    add_disable_option(parser)


def run(arguments: argparse.Namespace) -> None:
    for name in arguments.passes:
        if name not in compiler.PASSES:
            hint = did_you_mean(name, compiler.PASSES) or f"the passes are {', '.join(compiler.PASSES)}"
            raise UsageError(f"there is no pass '{name}'; {hint}")
    require_writable(arguments.output)
    with compiling():
        module = compiler.parsed(*_read(arguments.file))
        text = compiler.resumed(
            module, arguments.passes, arguments.language, arguments.disable, arguments.generic
        )
    write_text(text, arguments.output)


def _read(path: str) -> tuple[str, str]:
    """The text, and the name that it has in messages."""
    if path.endswith((".mlg", ".onnx")):
        hint = f"make the IR first: mlgraph compile {path} --emit tensor | mlgraph opt"
        raise InputError(f"{path} is a program, and opt reads IR", hint=hint)
    if path == "-" and sys.stdin.isatty():
        raise UsageError("name a file of IR, or pipe one in")
    name = "<stdin>" if path == "-" else path
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        return data.decode("utf-8-sig"), name
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"cannot read {name}: it is not UTF-8 text") from None
