"""`mlgraph explain`."""

from __future__ import annotations

import argparse
import json
import sys

from mlgraph.cli.call import add_call_arguments, call_of
from mlgraph.cli.options import add_shared_options
from mlgraph.cli.output import require_writable, write_text
from mlgraph.report.terminal import notice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_call_arguments(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the whole report as JSON")
    form.add_argument("--html", metavar="OUT", help="write a page with the source, the kernels and the arena")
    parser.add_argument("--all", action="store_true", help="leave nothing out of the text")
    parser.add_argument(
        "--profile", action="store_true", help="run it and add times; an argument with no value is random"
    )
    add_shared_options(parser)


def run(arguments: argparse.Namespace) -> None:
    page = arguments.html if arguments.job.is_first else None
    require_writable(page, [arguments.file])
    call = call_of(arguments)
    if arguments.profile:
        report = call.graph.profile(**call.values(invents=True))
    else:
        report = call.graph.explain(**call.types(fills_bounds=True))
    if arguments.json:
        print(json.dumps(report.to_dict(), indent=2))
    elif page is not None:
        require_writable(page, call.engine.source.files)
        write_text(report.to_html(), page)
        notice(f"wrote {page}")
    else:
        report.show(sys.stdout, arguments.all)
