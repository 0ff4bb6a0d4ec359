"""The options that several commands share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Iterable

from mlgraph.api.devices import NAMES
from mlgraph.api.model import Model, load
from mlgraph.cli import UsageError
from mlgraph.cli.values import plain_value
from mlgraph.core.errors import did_you_mean
from mlgraph.core.target import PRECISIONS, TAPE_BYTES


def add_shared_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("shared options")
    group.add_argument("--device", type=_device, default="auto", help=f"{', '.join(NAMES)} or gpu:N")
    group.add_argument(
        "-D", dest="consts", action="append", default=[], metavar="CONST=VALUE", help="override a const"
    )
    group.add_argument(
        "--bound", action="append", default=[], metavar="SIZE=N", help="compile once for every size up to N"
    )
    group.add_argument("--seed", type=int, default=0, metavar="N", help="of every random value (default: 0)")
    group.add_argument("--threads", type=at_least(1), metavar="N", help="CPU threads (default: every core)")
    group.add_argument("--strict-placement", action="store_true", help="refuse a pin that cannot be met")
    group.add_argument(
        "--tape-bytes",
        type=at_least(0),
        default=TAPE_BYTES,
        metavar="N",
        help=f"that a loop may save for its gradient before it replays (default: {TAPE_BYTES:_})",
    )
    group.add_argument(
        "--precision",
        choices=PRECISIONS,
        default="exact",
        help="what a GPU may round the operands of f32 products to (default: exact)",
    )
    add_disable_option(group)
    group.add_argument("--mpi", action="store_true", help="be one rank of the job that mpiexec has started")


def add_disable_option(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--disable",
        type=comma_separated,
        action="extend",
        default=[],
        metavar="NAME",
        help="turn off an optional pass or rewrite",
    )


def load_model(path: str, arguments: argparse.Namespace, check_nan: bool = False) -> Model:
    consts = assignments(arguments.consts, "CONST=VALUE")
    return load(
        path,
        arguments.device,
        consts={name: plain_value(name, text) for name, text in consts.items()},
        bounds={
            name: plain_value(name, text) for name, text in assignments(arguments.bound, "SIZE=N").items()
        },
        seed=arguments.seed,
        threads=arguments.threads,
        strict_placement=arguments.strict_placement,
        disable=arguments.disable,
        tape_bytes=arguments.tape_bytes,
        precision=arguments.precision,
        check_nan=check_nan,
        comm=arguments.job.comm,
    )


def assignments(words: Iterable[str], form: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for word in words:
        name, _, value = (part.strip() for part in word.partition("="))
        if not name or not value:
            raise UsageError(f"expected {form}, not '{word}' (put a value that has spaces in quotes)")
        if name in pairs:
            raise UsageError(f"'{name}' is given twice")
        pairs[name] = value
    return pairs


def at_least(low: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not re.fullmatch(r"\d[\d_]{0,17}(?<!_)", text) or int(text) < low:
            raise argparse.ArgumentTypeError(f"expected a whole number, {low} or more, not '{text}'")
        return int(text)

    return whole_number


def comma_separated(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _device(name: str) -> str:
    if name in NAMES or re.fullmatch(r"gpu:\d+", name):
        return name
    hint = "write 'gpu'" if name.startswith("cuda") else did_you_mean(name, NAMES)
    raise argparse.ArgumentTypeError(f"there is no device '{name}'; {hint or 'use ' + ', '.join(NAMES)}")
