"""The passes, in order."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from mlgraph.dialects.module import STAGES, stage_of
from mlgraph.dialects.verify import verify_module
from mlgraph.errors import InputError, did_you_mean
from mlgraph.transforms.autodiff import AnchorVariables, Differentiate
from mlgraph.transforms.base import Compilation, Pass
from mlgraph.transforms.bufferize import Bufferize
from mlgraph.transforms.dead_code import RemoveDeadCode
from mlgraph.transforms.decompose import Decompose
from mlgraph.transforms.fuse import Fuse
from mlgraph.transforms.inline import Inline
from mlgraph.transforms.lower_cpu import LowerToCpu
from mlgraph.transforms.lower_gpu import LowerToGpu
from mlgraph.transforms.merge_products import MergeProducts
from mlgraph.transforms.place import CheckPins, Place
from mlgraph.transforms.preallocate import Preallocate
from mlgraph.transforms.share_kernels import ShareKernels
from mlgraph.transforms.simplify import Simplify

# For each stage, the passes that make it from the one before.
PIPELINE: Mapping[str, tuple[Pass, ...]] = MappingProxyType(
    {
        "optimized": (
            AnchorVariables(),
            Inline(),
            Simplify(),
            Differentiate(),
            Inline(),
            Simplify(),
            MergeProducts(),
        ),
        "placed": (Place(),),
        "fused": (Decompose(), Fuse()),
        "buffered": (Bufferize(), ShareKernels(), Preallocate()),
        "lowered": (LowerToCpu(), LowerToGpu()),
    }
)

# The reference device runs the program as it was written, so it needs only the gradients.
FOR_REFERENCE = (Differentiate(), CheckPins())

PASSES: Mapping[str, type[Pass]] = MappingProxyType(
    {
        each.name: type(each)
        for group in (*PIPELINE.values(), FOR_REFERENCE, [RemoveDeadCode()])
        for each in group
    }
)


def optional_rewrites() -> dict[str, str]:
    """Each name that `--disable` takes, and what it does."""
    names: dict[str, str] = {}
    for kind in PASSES.values():
        if kind.optional:
            names[kind.name] = " ".join((kind.__doc__ or "").split())
        names |= kind.switches
    return names


def check_disabled(names: Sequence[str]) -> None:
    known = optional_rewrites()
    for name in names:
        if name not in known:
            hint = f"{did_you_mean(name, known) or ''} The names are: {', '.join(known)}".strip()
            raise InputError(f"there is no optional pass or rewrite '{name}'", hint=hint)


def passes_between(first: str, last: str) -> list[Pass]:
    stages = STAGES[STAGES.index(first) + 1 : STAGES.index(last) + 1]
    return [each for stage in stages for each in PIPELINE[stage]]


def run_passes(
    module: ModuleOp, passes: Sequence[ModulePass], context: Context, verify: bool = False
) -> None:
    for each in passes:
        start = time.perf_counter()
        each.apply(context, module)
        if isinstance(context, Compilation):
            context.pass_seconds.append((each.name, time.perf_counter() - start))
        if verify:
            verify_module(module)


def advance(module: ModuleOp, stage: str, context: Context, verify: bool = False) -> None:
    """Run whatever passes lie between the module's stage and a later one."""
    run_passes(module, passes_between(stage_of(module), stage), context, verify)
