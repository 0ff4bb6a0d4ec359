"""The op that runs a kernel written in C or CUDA."""

from __future__ import annotations

import re
from collections.abc import Sequence
from math import prod
from typing import Any

from xdsl.irdl import (
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    traits_def,
    var_operand_def,
    var_result_def,
)

from mlgraph.dialects.attributes import Int, Ints, Text, Texts
from mlgraph.dialects.base import Op
from mlgraph.dialects.tensor.control import UsesFunctions
from mlgraph.dialects.tensor.traits import AllocatesVariables
from mlgraph.dialects.types import TensorType, Value

_LAUNCH_LIMITS = (2**31 - 1, 65_535, 65_535, 1024, 1024, 64)


def is_library(text: str) -> bool:
    """A static archive would go stale in the cache, and anything else might be an option of the linker."""
    return bool(re.fullmatch(r"\w[\w.+-]*|/.*\.(so(\.\d+)*|dylib)", text))


@irdl_op_definition
class CustomOp(Op):
    """A kernel whose bodies are written in C or CUDA.

    `names` has the bodies' name for each operand and result, and `definitions` their constants, as
    declarations. A body is its file, its first line and its text. `launch` is the grid, then the block.
    With `tasks`, the C body runs that many times, in parallel, and finds its number in `mlg_task`.
    `link` has the libraries that the C body needs, each as a name such as `gsl` or as an absolute path.
    A kernel that a pass wrote names its `schedule`. One without is the user's, and is not trusted.

    1. There is at least one body, and a CUDA body has a launch of six sizes within CUDA's limits.
    2. `symbol` is a name, and `names` holds a distinct name for each operand and result.
    3. `backward` is a function of the module. It takes the operands, the results and their gradients,
       and gives a gradient for each float operand.
    4. Each library in `link` is a shared one.
    """

    name = "mlg_tensor.custom"
    traits = traits_def(AllocatesVariables(), UsesFunctions())
    arguments = var_operand_def(TensorType)
    returned = var_result_def(TensorType)
    symbol = prop_def(Text)
    names = prop_def(Texts)
    definitions = prop_def(Texts)
    c = opt_prop_def(Texts)
    cuda = opt_prop_def(Texts)
    link = opt_prop_def(Texts)
    launch = opt_prop_def(Ints)
    tasks = opt_prop_def(Int)
    backward = opt_prop_def(Text)
    schedule = opt_prop_def(Text)

    def __init__(self, arguments: Sequence[Value], types: Sequence[TensorType], **properties: Any) -> None:
        self.define(arguments, types, **properties)

    def verify_(self) -> None:
        names = self.names.data
        self.require(
            len(names) == len(set(names)) == len(self.inputs) + len(self.results), "name each tensor once"
        )
        for name in (self.symbol.data, *names):
            self.require(name.isidentifier(), f"'{name}' is not a name")
        self.require(not self.tasks or 0 <= self.tasks.data < 2**63, "'tasks' must be a count")
        for library in self.link.data if self.link else ():
            self.require(is_library(library), f"'{library}' is neither a name nor a shared library's path")
        bodies = [body.data for body in (self.c, self.cuda) if body]
        self.require(bodies, "there must be a body")
        self.require(
            all(len(body) == 3 and body[1].isdecimal() for body in bodies), "a body is file, line, text"
        )
        if self.cuda:
            launch = self.launch.data if self.launch else ()
            self.require(len(launch) == 6, "'launch' is three sizes for the grid and three for the block")
            inside = all(0 <= size <= limit for size, limit in zip(launch, _LAUNCH_LIMITS))
            self.require(inside and 0 < prod(launch[3:]) <= 1024, "the launch is beyond CUDA's limits")
