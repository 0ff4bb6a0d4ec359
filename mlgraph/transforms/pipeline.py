"""The passes, in order."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from mlgraph.core.errors import CompileError, InputError, did_you_mean
from mlgraph.core.recursion import deep_stack
from mlgraph.dialects.base import Op, ops_of
from mlgraph.dialects.module import STAGES, Options, stage_of
from mlgraph.dialects.types import DEVICES
from mlgraph.dialects.verify import verify_module
from mlgraph.transforms.attention import FindAttention
from mlgraph.transforms.base import Compilation, Pass
from mlgraph.transforms.complex import LowerComplex
from mlgraph.transforms.derive import AnchorVariables, Differentiate, Vectorize
from mlgraph.transforms.fuse import Fuse
from mlgraph.transforms.implement import Implement
from mlgraph.transforms.loops.sink import SinkLoops
from mlgraph.transforms.loops.split import SplitLoops
from mlgraph.transforms.lower.cpu import LowerToCpu
from mlgraph.transforms.lower.gpu import LowerToGpu
from mlgraph.transforms.memory.bufferize import Bufferize
from mlgraph.transforms.memory.preallocate import Preallocate
from mlgraph.transforms.memory.share_kernels import ShareKernels
from mlgraph.transforms.tensor.buckets import BucketCollectives, NoteReadiness
from mlgraph.transforms.tensor.check_indices import CheckIndices
from mlgraph.transforms.tensor.dead_code import RemoveDeadCode
from mlgraph.transforms.tensor.decompose import Decompose
from mlgraph.transforms.tensor.inline import Inline
from mlgraph.transforms.tensor.merge_products import MergeProducts
from mlgraph.transforms.tensor.place import CheckPins, Place
from mlgraph.transforms.tensor.precision import RoundOperands
from mlgraph.transforms.tensor.simplify import Simplify
from mlgraph.transforms.tensor.stabilize import Stabilize

Added = Mapping[str, Sequence[ModulePass]]  # a third party's passes, by the stage that they work on

# For each stage, the passes that make it from the one before.
PIPELINE: Mapping[str, tuple[Pass, ...]] = MappingProxyType(
    {
        "optimized": (
            AnchorVariables(),
            LowerComplex(),
            Stabilize(),
            Inline(),
            NoteReadiness(),
            Simplify(),
            Vectorize(),
            FindAttention(),
            Differentiate(),
            Inline(),
            Simplify(),
            MergeProducts(),
        ),
        "placed": (Place(),),
        "fused": (BucketCollectives(), SplitLoops(), RoundOperands(), Decompose(), Implement(), Fuse()),
        "buffered": (Bufferize(), SinkLoops(), ShareKernels(), Preallocate()),
        "lowered": (LowerToCpu(), LowerToGpu()),
    }
)

# The reference device runs the program as it was written, so it needs only what gives that its meaning.
FOR_REFERENCE = (AnchorVariables(), LowerComplex(), Stabilize(), Differentiate(), CheckPins())

PASSES: Mapping[str, type[Pass]] = MappingProxyType(
    {
        each.name: type(each)
        for group in (*PIPELINE.values(), FOR_REFERENCE, [CheckIndices(), RemoveDeadCode()])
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


@deep_stack
def run_passes(
    module: ModuleOp, passes: Sequence[ModulePass], context: Context, verify: bool = False
) -> None:
    verified = None
    for each in passes:
        start = time.perf_counter()
        each.apply(context, module)
        if isinstance(context, Compilation):
            context.pass_seconds.append((each.name, time.perf_counter() - start))
        if verify and (now := _snapshot(module)) != verified:
            verify_module(module)
            verified = now


def _snapshot(module: ModuleOp) -> list[object]:
    """All that the verifier reads. Many passes change none of it, and this is far quicker than verifying."""
    facts: list[object] = [dict(module.attributes), dict(module.properties)]
    blocks = list(module.body.blocks)
    for block in blocks:
        facts += block, block.arg_types
        for op in ops_of(block):
            operands = op.inputs if isinstance(op, Op) else tuple(op.operands)
            facts += op, operands, op.properties.copy(), op.attributes.copy()
            facts += [result.type for result in op.results]
            for region in op.regions:
                facts.append(region)
                blocks += region.blocks
    return facts


def advance(
    module: ModuleOp, stage: str, context: Context, verify: bool = False, added: Added | None = None
) -> None:
    """Run whatever passes lie between the module's stage and a later one, and those `added` to each."""
    for each in STAGES[STAGES.index(stage_of(module)) + 1 : STAGES.index(stage) + 1]:
        run_passes(module, PIPELINE[each], context, verify)
        run_added(module, added, context)


@dataclass(frozen=True)
class Advance(ModulePass):
    """Verifies the module, and runs every pass from its stage up to the stage `to`.

    `target` is where work goes unless it is pinned, `cpu` or `gpu`. It is fixed once the module is placed.
    """

    name = "mlg-advance"
    to: str = STAGES[-1]
    target: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for name, value, known in (("stage", self.to, STAGES), ("target", self.target or "cpu", DEVICES)):
            if value not in known:
                raise InputError(f"there is no {name} '{value}'", hint=f"use one of {', '.join(known)}")
        verify_module(op)
        stage, options = stage_of(op), Options.of(op)
        if STAGES.index(self.to) < STAGES.index(stage):
            raise CompileError(f"the module is in the {stage} stage, which comes after {self.to}")
        device = options.target.device
        if self.target not in (None, device) and STAGES.index(stage) >= STAGES.index("placed"):
            raise CompileError(f"the module is already placed, for the {device}")
        options.on(self.target or device).record_in(op)
        advance(op, self.to, ctx)


def check_added(passes: object) -> Added:
    """The `passes` option in its regular form."""
    if not isinstance(passes, Mapping):
        raise InputError("'passes' maps stages to passes", hint="write passes={'optimized': [MyPass()]}")
    added = {}
    for stage, group in passes.items():
        if stage not in STAGES:
            hint = did_you_mean(str(stage), STAGES) or f"the stages are {', '.join(STAGES)}"
            raise InputError(f"there is no stage '{stage}' to put a pass at", hint=hint)
        added[stage] = tuple(group) if isinstance(group, list | tuple) else (group,)
        for each in added[stage]:
            if not isinstance(each, ModulePass):
                raise InputError(f"a pass must be an instance of xDSL's ModulePass, not {each!r}")
    return added


def run_added(module: ModuleOp, added: Added | None, context: Context | None = None) -> None:
    """Run the passes added to the module's stage. The built-in ones trust their input, so verify it."""
    stage = stage_of(module)
    if not (passes := (added or {}).get(stage)):
        return
    run_passes(module, passes, context or Compilation())
    try:
        verify_module(module)
    except CompileError as error:
        names = ", ".join(each.name for each in passes)
        error.message += f" (after {names}, added to the {stage} stage)"
        raise
