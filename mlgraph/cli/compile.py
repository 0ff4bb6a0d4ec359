"""`mlgraph compile`."""

from __future__ import annotations

import argparse

from mlgraph.api.model import EMITTED
from mlgraph.cli.call import add_call_arguments, call_of
from mlgraph.cli.options import add_shared_options
from mlgraph.cli.output import require_writable, write_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_call_arguments(parser)
    parser.add_argument("--emit", required=True, choices=EMITTED, metavar="STAGE", help=", ".join(EMITTED))
    parser.add_argument("-o", dest="output", metavar="OUT", help="write to a file")
    add_shared_options(parser)


def run(arguments: argparse.Namespace) -> None:
    output = arguments.output if arguments.job.is_first else None
    require_writable(output, [arguments.file])
    call = call_of(arguments)
    text = call.graph.emit(arguments.emit, **call.types(fills_bounds=arguments.emit != "stablehlo"))
    require_writable(output, call.engine.source.files)
    write_text(text, output)
