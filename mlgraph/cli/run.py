"""`mlgraph run`."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from mlgraph.cli import UsageError
from mlgraph.cli.call import Call, add_call_arguments, call_of
from mlgraph.cli.job import Job
from mlgraph.cli.launcher import launch
from mlgraph.cli.options import add_shared_options, assignments, at_least
from mlgraph.cli.outcome import ComplaintError
from mlgraph.cli.output import (
    RESULT_SUFFIXES,
    print_results,
    require_fitting,
    require_writable,
    write_results,
)
from mlgraph.cli.steps import Steps
from mlgraph.cli.stops import Stops
from mlgraph.cli.values import Random, parse_value, random_values
from mlgraph.core.errors import Error, InputError, MismatchError
from mlgraph.core.signature import Dense
from mlgraph.report.terminal import counted, notice, print_error

if TYPE_CHECKING:
    from mlgraph.report.report import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_call_arguments(parser)
    add = parser.add_argument
    add("-o", dest="output", metavar="OUT", help=f"write the results to a file: {', '.join(RESULT_SUFFIXES)}")
    add(
        "--steps",
        type=at_least(0),
        default=1,
        metavar="N",
        help="call the graph N times; keep the last results",
    )
    add("--state", metavar="CHECKPOINT", help="load this if it exists, and save it at the end or on Ctrl-C")
    add("--save-every", type=at_least(1), metavar="N", help="with --state, also save after every N steps")
    add(
        "--set",
        action="append",
        default=[],
        metavar="STATE=VALUE",
        help="assign a state before the first step",
    )
    add("--profile", action="store_true", help="also measure each kernel and source line")
    add("--all", action="store_true", help="with --profile, leave nothing out")
    add("--check-nan", action="store_true", help="stop at the operation that first makes a NaN (slow)")
    add_shared_options(parser)


def run(arguments: argparse.Namespace) -> int | None:
    job, output, checkpoint = arguments.job, arguments.output, arguments.state
    if output is not None and not output.lower().endswith(RESULT_SUFFIXES):
        raise UsageError(f"the name after -o must end in one of {', '.join(RESULT_SUFFIXES)}")
    if arguments.profile and arguments.check_nan:
        raise UsageError("--check-nan does not run the compiled kernels, so it cannot go with --profile")
    if arguments.save_every and checkpoint is None:
        raise UsageError("--save-every needs a file to save to: add --state CHECKPOINT")
    settings = assignments(arguments.set, "STATE=VALUE")
    if job.is_first:
        require_writable(output, [arguments.file, checkpoint])
        require_writable(checkpoint, [arguments.file])
    _check_the_job(job, arguments)

    stops, has_work_to_save = Stops(), bool(checkpoint or output)
    try:
        with stops.listening(has_work_to_save=has_work_to_save), ExitStack() as cleanup:
            if checkpoint is not None and job.is_first:
                from mlgraph.cli.claim import Claim
                from mlgraph.exec.storage.checkpoint import require_no_index

                require_no_index(checkpoint)
                claim = Claim(checkpoint)
                cleanup.callback(claim.release)
                stops.before_forced_exit = claim.release
            results, report = _work(arguments, settings, stops)
        if output is None:
            print_results(results)
        if report is not None:
            sys.stdout.flush()
            report.show(sys.stderr, arguments.all)
    except KeyboardInterrupt as interrupt:
        if stops.received is None:
            raise
        raise ComplaintError(128 + stops.received, str(interrupt) or "interrupted") from None
    except OSError:
        if stops.received is None:  # or else the signal has ended the output's reader too
            raise
    return None if stops.received is None else 128 + stops.received


def _check_the_job(job: Job, arguments: argparse.Namespace) -> None:
    size, rank = launch()
    if job.comm is None and size > 1 and rank == 0:
        message = f"the launcher started {size} copies of this command, and each runs by itself"
        warnings.warn(f"{message}; add --mpi to make them one job", stacklevel=1)
    options = {
        "--steps": arguments.steps,
        "--save-every": arguments.save_every,
        "--profile": arguments.profile,
    }
    job.require_alike(options | {"--state": arguments.state is None})


def _work(
    arguments: argparse.Namespace, settings: Mapping[str, str], stops: Stops
) -> tuple[Any, Report | None]:
    """Everything that reads or writes a file. Gives the last step's results, and the profile."""
    job, checkpoint = arguments.job, arguments.state
    output = arguments.output if job.is_first else None
    call = call_of(arguments, arguments.check_nan)
    values = call.values()
    if checkpoint is not None and _exists(job, checkpoint):
        _resume(call, checkpoint)
    _assign(call, settings)
    step, structure = call.compiled(values)
    for path in (output, checkpoint) if job.is_first else ():
        require_writable(path, call.engine.source.files)
    if output is not None:
        require_fitting(output, structure)
    if checkpoint is not None:
        _give_every_state_its_value(call)
    report = call.graph.profile(**values) if arguments.profile else None

    steps = Steps(step, arguments.steps, stops)
    signalled = _run_and_save(job, call, steps, stops, checkpoint, arguments.save_every)
    if stops.received is not None:
        text = f"interrupted after {steps.done:,} of {counted(steps.count, 'step')}"
        notice(job.attributed(text, signalled or [job.group.rank]))
    if steps.latest is not None and output is not None:
        write_results(steps.latest, output)
    return steps.latest, report


def _run_and_save(
    job: Job, call: Call, steps: Steps, stops: Stops, checkpoint: str | None, interval: int | None
) -> list[int]:
    """Gives the ranks that a signal stopped."""

    def save() -> None:
        if checkpoint is not None:
            call.model.state.save(checkpoint)
            notice(f"saved {checkpoint} after {counted(steps.done, 'step')}")

    def save_in_passing() -> None:
        assert checkpoint is not None
        try:
            call.model.state.save(checkpoint)
        except Error as error:  # to stop now would lose the steps for certain
            warnings.warn(f"{error.message}; the run goes on, and will try again", stacklevel=1)

    logs = job.comm is not None and job.is_first  # a launcher gives it a pipe, and not the terminal
    try:
        steps.run(save_in_passing, interval, logs)
    except Exception as error:
        if isinstance(error, Error) and steps.count > 1:
            error.message += f" (at step {steps.done + 1:,} of {steps.count:,})"
        try:
            if steps.done:  # a call that fails changes nothing, so the steps before it need not be lost
                save()
        except Error as unsaved:
            print_error(unsaved)
        raise
    signalled = _stop_together(job, steps, stops)
    save()
    return signalled


def _stop_together(job: Job, steps: Steps, stops: Stops) -> list[int]:
    """A step commits on all ranks or on none, so they stop after the same one, wherever a signal came."""
    if stops.received is not None and steps.done < steps.count:
        job.call_out()
    signals = job.regroup(stops.received)
    stops.received = stops.received or next(filter(None, signals), None)
    return [rank for rank, number in enumerate(signals) if number]


def _exists(job: Job, checkpoint: str) -> bool:
    """For any rank. One that cannot see it must not start afresh, so it goes on to the load's error."""
    return any(job.group.everyones("looking for the checkpoint", os.path.exists(checkpoint)))


def _give_every_state_its_value(call: Call) -> None:
    """Left to the save, reading a file or compiling a starting value could fail after all the work."""
    engine = call.engine
    with engine.serving():
        engine.store.read_files()
        engine.runner.initialise(name for name in call.model.state if name in engine.store.states)


def _resume(call: Call, checkpoint: str) -> None:
    try:
        call.model.state.load(checkpoint)
    except Error as error:
        advice = "give --state a new name, and take what you need from this file with --set NAME=FILE:NAME"
        is_for_python = isinstance(error, MismatchError)  # its hint names keyword arguments
        error.hint = f"the file is untouched; {advice if is_for_python else error.hint or advice}"
        raise
    notice(f"resuming from {checkpoint}")


def _assign(call: Call, settings: Mapping[str, str]) -> None:
    for name, text in settings.items():
        value = parse_value(name, text, takes_words=False)
        if isinstance(value, Random):
            value = random_values(name, _type_for(call, name, value), call.engine.settings.seed)
        call.model.state[name] = value


def _type_for(call: Call, name: str, random: Random) -> Dense:
    if random.dtype is None:
        stored = call.engine.store.states.get(name)
        if stored is None:  # a held slot, or a mistake that reading it will name
            return Dense("f32", call.model.state[name].shape)
        return Dense(stored.declaration.dtype, stored.declaration.shape)
    shape = tuple(size for size in random.shape if isinstance(size, int))
    if random.sparse or shape != random.shape:
        raise InputError(f"the state '{name}' needs a dense type with numbers for sizes", hint="write random")
    return Dense(random.dtype, shape)
