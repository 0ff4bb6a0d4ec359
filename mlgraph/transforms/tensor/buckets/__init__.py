"""Packs the tensors that ranks exchange into flat buckets, and starts each as soon as it is full.

    %g2 = ...                               %g2 = ...
    %g1 = ...                       =>      %b = collective(concatenate(%g2, ...))
    %s1, %s2 = collective(%g1, %g2)         %g1 = ...
                                            %s2 = slice(%b)

1. `readiness` notes, before differentiation, the order in which gradients will be complete.
2. `rounds` finds the collectives of a block that can travel together.
3. `packing` puts a round's tensors in order, and the small ones of one kind and type into shared buckets.
4. `overlap` moves each bucket up to where its last tensor is made.

Every rank must make the same buckets, though its batch may have another size and so compile differently.
So they never depend on where the operands turn out to be computed. And ranks may meet in the two sides
of a branch, so there a round is one collective, and keeps its order.
"""

from __future__ import annotations

from typing import ClassVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from mlgraph.dialects.base import ops_of
from mlgraph.dialects.module import functions_of
from mlgraph.dialects.tensor import CallLike, IfOp
from mlgraph.transforms.base import Pass, Run
from mlgraph.transforms.tensor.buckets.overlap import start_early
from mlgraph.transforms.tensor.buckets.packing import pack
from mlgraph.transforms.tensor.buckets.readiness import NoteReadiness
from mlgraph.transforms.tensor.buckets.rounds import rounds_of
from mlgraph.transforms.tensor.effects import Exchanges

__all__ = ["BucketCollectives", "NoteReadiness"]


class BucketCollectives(Pass):
    """Packs what ranks exchange into flat buckets, in the types that MPI and NCCL reduce alike."""

    name = "mlg-bucket-collectives"
    accepts = ("placed",)
    switches: ClassVar[dict[str, str]] = {
        "share-buckets": "send small tensors to the other ranks together",
        "overlap-collectives": "start a collective as soon as its tensors are made, and work on meanwhile",
    }

    def run(self, module: ModuleOp, run: Run) -> None:
        functions, shares = functions_of(module), run.allows("share-buckets")
        exchanges, called_in_branches = Exchanges(functions), set[str]()

        def visit(block: Block, is_in_branch: bool) -> None:
            for op in filter(exchanges.first_in, ops_of(block)):
                if isinstance(op, CallLike) and is_in_branch:
                    called_in_branches.add(op.callee.data)
                for inner in op.blocks:
                    visit(inner, is_in_branch or isinstance(op, IfOp))
            for round_ in rounds_of(block, exchanges, may_join=shares and not is_in_branch):
                pack(round_, keeps_order=is_in_branch, shares=shares)
            if run.allows("overlap-collectives"):
                start_early(block, exchanges)

        for name in reversed(functions):  # callers first
            if exchanges.first_of(name):
                visit(functions[name].block, name in called_in_branches)
