"""`mlgraph export`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from mlgraph.api.bounds import Bounds, checked_bounds
from mlgraph.api.exporting import VECTOR_WIDTHS, cpu_target, export_for_cpu, export_for_gpu
from mlgraph.api.model import Model, engine_of
from mlgraph.cli import UsageError
from mlgraph.cli.options import add_shared_options, assignments, load_model
from mlgraph.cli.output import require_writable
from mlgraph.cli.values import plain_value
from mlgraph.cli.wanted import sizes_in_types, values_in, wanted_graphs
from mlgraph.core.errors import InputError, MismatchError
from mlgraph.exec.storage.drafts import replacing
from mlgraph.exec.storage.exported_weights import header_of
from mlgraph.report.terminal import notice
from mlgraph.standalone import Library
from mlgraph.standalone.building import build_command
from mlgraph.standalone.header import MARK
from mlgraph.standalone.refusals import require_name
from mlgraph.standalone.spelling import identifier


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [GRAPH ...] [NAME=VALUE ...] -o FOLDER [options]"
    add = parser.add_argument
    add("file", metavar="FILE", help="a .mlg program, an .onnx or .keras model, or StableHLO in .mlir")
    add(
        "words",
        nargs="*",
        default=[],
        metavar="[GRAPH ...] NAME=VALUE",
        help="the graphs, their sizes, and the types or compile-time values of untyped parameters. "
        "GRAPH.NAME=VALUE is for one graph alone, and a.stored=N is the most values of a sparse argument a",
    )
    add("-o", dest="output", required=True, metavar="FOLDER", help="for NAME.h, NAME.c and NAME.bin")
    add("--name", help="that starts the name of each file and function (default: that of FILE)")
    add("--state", metavar="CHECKPOINT", help="take the weights from this, or from what a library saved")
    add(
        "--vector-width",
        choices=VECTOR_WIDTHS,
        help="in bits, or all that this processor has (default: 128, which runs on any x86-64 or Arm)",
    )
    add("--lapack", action="store_true", help="hand large factorisations to a LAPACK that you link")
    add(
        "--padded-results",
        action="store_true",
        help="you leave room for the bounds of a result with run-time sizes, which spares a copy of it",
    )
    add_shared_options(parser)


def run(arguments: argparse.Namespace) -> None:
    device = "cpu" if arguments.device == "auto" else arguments.device
    if device == "reference" or arguments.mpi:
        what = (
            "--mpi: a library runs in one process" if arguments.mpi else "the reference device: it is Python"
        )
        raise UsageError(f"there is no export for {what}")
    if device != "cpu" and (arguments.lapack or arguments.vector_width or arguments.padded_results):
        raise UsageError("--lapack, --vector-width and --padded-results are for the CPU")
    name = identifier(Path(arguments.file).stem) if arguments.name is None else arguments.name
    require_name(name)
    model, bounds = _loaded(arguments)
    wanted = wanted_graphs(model, arguments.words, bounds)
    wanted = [each._replace(pads_results=arguments.padded_results) for each in wanted]
    missing = [] if arguments.state is None else _load_state(model, arguments.state)
    engine = engine_of(model)
    if device == "cpu":
        target = cpu_target(arguments.vector_width or VECTOR_WIDTHS[0], arguments.lapack)
        library = export_for_cpu(engine, name, wanted, target)
    else:
        library = export_for_gpu(engine, name, wanted, device)
    used = {x.name for each in library.interface.functions for x in each.plan.bindings if x.role == "state"}
    if lacking := [name for name in missing if name in used]:
        raise InputError(f"{arguments.state} does not match the program: it lacks {', '.join(lacking[:8])}")
    paths = _write(library, arguments.output, [arguments.file, arguments.state, *engine.source.files])
    notice(f"wrote {', '.join(paths[:-1])} and {paths[-1]}")
    if device == "cpu" and not arguments.vector_width:
        notice("it suits any processor, and --vector-width native may be several times as fast")
    remarks = (remark for each in library.interface.functions for remark in each.plan.remarks)
    if not arguments.lapack and any("LAPACK" in each.subject for each in remarks):
        notice("its factorisations are large, and would be faster with --lapack")
    notice(f"to build it: {build_command(library.interface, paths[1])}")


def _loaded(arguments: argparse.Namespace) -> tuple[Model, Bounds]:
    """The model, on the CPU for its starting values, and the bounds of sizes that it may not know."""
    bounds, in_types = assignments(arguments.bound, "SIZE=N"), sizes_in_types(values_in(arguments.words))
    apart = {name: plain_value(name, bounds.pop(name)) for name in in_types if name in bounds}
    rest = {"device": "cpu", "bound": [f"{name}={text}" for name, text in bounds.items()]}
    return load_model(arguments.file, argparse.Namespace(**vars(arguments) | rest)), checked_bounds(apart)


def _load_state(model: Model, checkpoint: str) -> list[str]:
    """The states that it lacks, which matter only if they are exported."""
    try:
        missing, unexpected = model.state.load(checkpoint, strict=False)
    except MismatchError as error:
        error.hint = None  # it names keyword arguments
        raise
    if unexpected:
        raise InputError(f"{checkpoint} does not match the program, which has no {', '.join(unexpected[:8])}")
    return missing


def _write(library: Library, folder: str, inputs: Sequence[str | None]) -> list[str]:
    """No file is replaced until all three are written."""
    files = {os.path.join(folder, name): content for name, content in library.files().items()}
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None
    for path in files:
        require_writable(path, inputs)
        _require_own(path)
    with ExitStack() as drafts:
        for path, content in files.items():
            draft = drafts.enter_context(replacing(path))
            draft.writelines(content)
            draft.flush()
    return list(files)


def _require_own(path: str) -> None:
    if not os.path.exists(path):
        return
    with open(path, "rb") as file:
        header, is_marked = header_of(path), MARK.encode() in file.read(256)
    if header and header.is_saved:
        hint = "move that file away, and name it with --state to go on from it"
        raise InputError(f"the export would replace {path}, which a library saved", hint=hint)
    if not (header or is_marked):
        hint = "choose another folder or --name, or remove that file"
        raise InputError(f"the export would replace {path}, which no earlier export wrote", hint=hint)
