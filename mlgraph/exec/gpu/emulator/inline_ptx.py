"""Turns each `asm` statement that the emulator knows into a call of its function in instructions.h.

The call's arguments are the operands in the order of the instruction's text. So the emulator reads the very
statement that NVRTC does, and a wrong qualifier or a swapped register changes what it computes.
"""

from __future__ import annotations

import re

_FUNCTIONS = {
    r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(b?f16)\.\1\.f32": r"mma_m16n8k16<ptx::\1>",
    r"mma\.sync\.aligned\.m16n8k8\.row\.col\.f32\.tf32\.tf32\.f32": "mma_m16n8k8_tf32",
    r"ldmatrix\.sync\.aligned\.m8n8\.x([124])\.shared\.b16": r"ldmatrix<\1, false>",
    r"ldmatrix\.sync\.aligned\.m8n8\.x([124])\.trans\.shared\.b16": r"ldmatrix<\1, true>",
    r"cvt\.rn\.(b?f16)x2\.f32": r"cvt_rn_x2<ptx::\1>",
    r"cvt\.rna\.tf32\.f32": "cvt_rna_tf32",
    r"ex2\.approx\.ftz\.f32": "ex2_approx_ftz",
    r"max\.NaN\.f32": "max_nan",
    r"cp\.async\.cg\.shared\.global": "cp_async_cg",
    r"cp\.async\.(commit_group|wait_group)": r"cp_async_\1",
}
_STATEMENT = re.compile(r'\basm(?: volatile)?\("(?P<name>[\w.]+)(?P<operands>[^";]*);"(?P<bindings>.*?)\);')
_BINDING = re.compile(r'"([=+]?)([rfl])"\s*(\([^"]*\))')


def with_emulated_ptx(cuda: str) -> str:
    return _STATEMENT.sub(_as_call, cuda)


def _as_call(statement: re.Match[str]) -> str:
    names = ((re.fullmatch(pattern, statement["name"]), each) for pattern, each in _FUNCTIONS.items())
    if not (function := next((name.expand(each) for name, each in names if name), None)):
        return statement[0]
    bound = [
        value if modifier else f"ptx::{constraint}{value}"
        for modifier, constraint, value in _BINDING.findall(statement["bindings"])
    ]
    operands = re.sub(r"[][]", "", statement["operands"]).strip()
    operands = re.sub(r"%(\d+)", lambda number: bound[int(number[1])], operands)
    return f"ptx::{function}({{__COUNTER__, __LINE__}}{', ' * bool(operands)}{operands});"
