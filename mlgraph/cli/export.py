"""`mlgraph export`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from mlgraph.api.exporting import VECTOR_WIDTHS, Wanted, cpu_target, export_for_cpu, export_for_gpu
from mlgraph.api.model import Model, engine_of
from mlgraph.api.sizes import size_names
from mlgraph.cli import UsageError
from mlgraph.cli.call import Call, chosen_graph
from mlgraph.cli.options import add_shared_options, assignments, at_least, load_model
from mlgraph.cli.output import require_writable
from mlgraph.core.errors import InputError, MismatchError, did_you_mean
from mlgraph.exec.storage.drafts import replacing
from mlgraph.report.terminal import notice
from mlgraph.standalone import Library
from mlgraph.standalone.building import build_command
from mlgraph.standalone.header import MARK
from mlgraph.standalone.refusals import require_name
from mlgraph.standalone.spelling import identifier
from mlgraph.standalone.weights import MAGIC

_STORED = ".stored"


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
    add("--state", metavar="CHECKPOINT", help="take the weights from this, and not the starting values")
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
    arguments.device = "cpu"  # which computes the starting values
    model = load_model(arguments.file, arguments)
    wanted = [x._replace(pads_results=arguments.padded_results) for x in _wanted(model, arguments.words)]
    if arguments.state is not None:
        _load_state(model, arguments.state)
    engine = engine_of(model)
    if device == "cpu":
        target = cpu_target(arguments.vector_width or VECTOR_WIDTHS[0], arguments.lapack)
        library = export_for_cpu(engine, name, wanted, target)
    else:
        library = export_for_gpu(engine, name, wanted, device)
    paths = _write(library, arguments.output, [arguments.file, arguments.state, *engine.source.files])
    notice(f"wrote {', '.join(paths[:-1])} and {paths[-1]}")
    remarks = (remark for each in library.interface.functions for remark in each.plan.remarks)
    if not arguments.lapack and any("LAPACK" in each.subject for each in remarks):
        notice("its factorisations are large, and would be faster with --lapack")
    notice(f"to build it: {build_command(library.interface, paths[1])}")


def _wanted(model: Model, words: Sequence[str]) -> list[Wanted]:
    """Each graph gets the values that it has a name for, and its own before those that are for all."""
    source = engine_of(model).source
    named = [chosen_graph(source, word) for word in words if "=" not in word]
    names = list(dict.fromkeys(named)) or [chosen_graph(source, None)]
    texts = assignments((word for word in words if "=" in word), "NAME=VALUE")
    unused, wanted = set(texts), []
    for graph in names:
        parameters = source.outline.graphs[graph]
        typed = [text for name, text in texts.items() if "[" in text]
        known = {
            *(each.name + suffix for each in parameters for suffix in ("", _STORED)),
            *size_names(parameters),
        }
        own = {x.removeprefix(f"{graph}."): x for x in texts if x.startswith(f"{graph}.") and x not in known}
        taken = {x: x for x in texts if x in known or any(x in _sizes_in(each) for each in typed)} | own
        unused -= {*taken.values(), *(taken.keys() & texts.keys())}
        wanted.append(_graph_wanted(model, graph, {name: texts[word] for name, word in taken.items()}))
    for name in sorted(unused):
        parameters = tuple(each for graph in names for each in source.outline.graphs[graph])
        known = {*(each.name for each in parameters), *size_names(parameters)}
        hint = did_you_mean(name, known) or f"a const is set with -D {name}={texts[name]}"
        raise InputError(f"there is no parameter or size '{name}' in {' or '.join(names)}", hint=hint)
    return wanted


def _sizes_in(type_text: str) -> list[str]:
    return [size.strip() for size in type_text.partition("[")[2].rstrip("]").split(",")]


def _graph_wanted(model: Model, graph: str, texts: Mapping[str, str]) -> Wanted:
    try:
        stored = {
            x.removesuffix(_STORED): at_least(1)(text) for x, text in texts.items() if x.endswith(_STORED)
        }
    except argparse.ArgumentTypeError as error:
        raise InputError(f"the number of stored values: {error}") from None
    call = Call(model, graph, {name: text for name, text in texts.items() if not name.endswith(_STORED)})
    return Wanted(graph, call.types(fills_bounds=True), list(texts), stored)


def _load_state(model: Model, checkpoint: str) -> None:
    try:
        model.state.load(checkpoint)
    except MismatchError as error:
        error.hint = None  # it names keyword arguments
        raise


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
    if os.path.exists(path):
        with open(path, "rb") as file:
            start = file.read(256)
        if not (start.startswith(MAGIC) or MARK.encode() in start):
            hint = "choose another folder or --name, or remove that file"
            raise InputError(f"the export would replace {path}, which no earlier export wrote", hint=hint)
