"""The command line. Each command is a module with `add_arguments` and `run`, imported only when used."""

from __future__ import annotations

import argparse
import atexit
import gc
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from importlib import import_module
from types import MappingProxyType
from typing import NamedTuple, NoReturn

from mlgraph.cli.outcome import ComplaintError, Outcome
from mlgraph.cli.streams import guarded_streams, muted_streams
from mlgraph.core.errors import Error, did_you_mean
from mlgraph.core.recursion import deep_stack
from mlgraph.core.systems import require_supported_system
from mlgraph.report.terminal import notice, print_error, print_warning


class Command(NamedTuple):
    module: str
    purpose: str
    examples: tuple[str, ...]


COMMANDS = MappingProxyType(
    {
        "run": Command(
            "run",
            "Compile a graph and run it.",
            ("model.mlg x=[1,2,3]", "model.mlg train x=data.npz:x --steps 1000 --state run.safetensors"),
        ),
        "check": Command(
            "check",
            "Find a program's mistakes without running it.",
            ("model.mlg layers.mlg", "model.mlg H=28"),
        ),
        "explain": Command(
            "explain",
            "Say where a graph runs, and what the compiler made of it.",
            ("model.mlg train B=64", "model.mlg train B=64 --html report.html"),
        ),
        "compile": Command(
            "compile",
            "Print one stage of a graph: its IR, C, CUDA or PTX.",
            ("model.mlg train B=64 --emit fused", "model.mlg train B=64 --emit cuda -o train.cu"),
        ),
        "export": Command(
            "export",
            "Write graphs and their state as a C library that needs no Python.",
            ("fit.mlg step predict B=8 -o out", "net.onnx --bound batch=64 --vector-width native -o out"),
        ),
        "opt": Command(
            "opt",
            "Run passes on IR.",
            ("train.mlir -p mlg-inline,mlg-simplify", "train.mlir -t c -o train.c"),
        ),
        "import": Command(
            "import_model",
            "Translate an ONNX or Keras model to .mlg.",
            ("net.onnx -o net.mlg", "policy.keras -o policy.mlg"),
        ),
        "doctor": Command(
            "doctor", "Try the compiler, the cache, the GPU and MPI, and say how to mend them.", ("",)
        ),
    }
)


class UsageError(Exception):
    """The command line itself is wrong."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ComplaintError(2, f"{self.prog}: error: {message}\n  hint: see '{self.prog} --help'")


def main(words: Sequence[str] | None = None) -> int:
    """The exit status: 0, 1 for a fault in the program or its data, 2 for wrong usage, or 128 + a signal."""
    atexit.register(gc.freeze)  # Python's last collections take longer than a small program does
    words = list(sys.argv[1:] if words is None else words)
    with guarded_streams(), warnings.catch_warnings(), deep_stack:
        warnings.showwarning = lambda message, *_, **__: print_warning(str(message))
        # Ranks join before they parse, so that a wrong command line on one of them ends them all.
        return _told(_outcome_of(lambda: _on_all_ranks(words) if "--mpi" in words else _dispatch(words)))


def _on_all_ranks(words: list[str]) -> int:
    from mlgraph.cli.job import Job
    from mlgraph.cli.launcher import NoMpiError, end_the_launch, join_world
    from mlgraph.exec.interrupts import Hold

    try:
        with Hold().start():  # the others would wait for ever for a rank that had only half joined
            job = Job(join_world())
    except NoMpiError as error:
        print_error(error)
        end_the_launch()
        return 1
    with nullcontext() if job.is_first else muted_streams():
        try:
            outcome = _outcome_of(lambda: _dispatch(words, job.comm))
        except Exception as error:  # a bug, whose traceback this rank prints
            job.conclude(Outcome(1, f"error: {type(error).__name__}: {error}"))
            raise
        return _told(job.conclude(outcome))


def _outcome_of(work: Callable[[], int]) -> Outcome:
    status = 0
    try:
        status = work()
        sys.stdout.flush()
        return Outcome(status)
    except ComplaintError as error:
        return error.outcome
    except SystemExit as exit_:
        return Outcome(int(exit_.code or 0))
    except KeyboardInterrupt as interrupt:
        return Outcome(130, str(interrupt) or "interrupted")
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        return Outcome(status)
    except Error as error:
        fault = error
    except MemoryError as error:
        fault = Error(f"there is not enough memory. {error}".strip())
    except OSError as error:
        fault = Error(f"{error.filename or 'cannot write the output'}: {error.strerror or error}")
    return Outcome(status or 1, str(fault) if fault.place else f"error: {fault}")


def _told(outcome: Outcome) -> int:
    if outcome.complaint:
        notice(outcome.complaint)
    return outcome.status


def _dispatch(words: list[str], comm: object = None) -> int:
    require_supported_system()
    if not words or words[0] not in COMMANDS:
        _without_command(words)
    from mlgraph.cli.job import Job  # which brings NumPy, as every command does

    name, command = words[0], COMMANDS[words[0]]
    module = import_module(f"mlgraph.cli.{command.module}")
    examples = "".join(f"\n  mlgraph {name} {each}".rstrip() for each in command.examples)
    parser = _new_parser(f"mlgraph {name}", command.purpose, f"for example:{examples}")
    module.add_arguments(parser)
    parser.set_defaults(job=Job(comm))
    try:
        return module.run(parser.parse_intermixed_args(words[1:])) or 0
    except UsageError as error:
        parser.error(str(error))


def _without_command(words: list[str]) -> NoReturn:
    listing = "".join(f"\n  {name:9}{command.purpose}" for name, command in COMMANDS.items())
    parser = _new_parser(
        "mlgraph",
        f"Compiles tensor programs to C and CUDA.\n\ncommands:{listing}",
        "for example:\n  mlgraph run model.mlg x=[1,2,3]\n  mlgraph run --help",
    )
    parser.usage = "mlgraph COMMAND ..."
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    if words and not words[0].startswith("-") and words[0] != "help":
        is_program = words[0].endswith((".mlg", ".onnx", ".keras", ".mlir"))
        hint = (
            f"did you mean 'mlgraph run {words[0]}'?" if is_program else did_you_mean(words[0], COMMANDS, 0.6)
        )
        parser.error(f"there is no command '{words[0]}'; {hint or 'use ' + ', '.join(COMMANDS)}")
    if words[:1] == ["help"]:
        parser.exit(_dispatch([*words[1:2], "--help"]))
    if parser.parse_args(words).version:
        from importlib.metadata import version

        print(f"mlgraph {version('mlgraph')}")
        parser.exit()
    parser.print_help(sys.stderr)
    parser.exit(2)


def _new_parser(name: str, description: str, epilog: str) -> _Parser:
    formatter = partial(argparse.RawDescriptionHelpFormatter, width=_columns() - 2)
    return _Parser(
        name, description=description, epilog=epilog, formatter_class=formatter, allow_abbrev=False
    )


def _columns() -> int:
    """As argparse would find it, but for its import of shutil and three compressors at every start."""
    with suppress(KeyError, ValueError):
        if (columns := int(os.environ["COLUMNS"])) > 0:
            return columns
    with suppress(OSError):
        return os.get_terminal_size(1).columns or 80
    return 80
