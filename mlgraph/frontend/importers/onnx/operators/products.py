"""Matrix products and contractions."""

from __future__ import annotations

import re
from collections.abc import Mapping

from mlgraph.core.elements import is_float, is_half
from mlgraph.frontend.importers.onnx.halves import in_f32
from mlgraph.frontend.importers.onnx.node import Flag, Node, Result, Rule, call
from mlgraph.frontend.importers.onnx.values import Value


def gemm(
    node: Node,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Result | list[Result]:
    if is_half(a.dtype) and (alpha, beta) != (1, 1):  # the unscaled product might overflow
        return in_f32(gemm)(node, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    left = a.text if not transA else f"{a}.T" if a.rank <= 2 else f"swapaxes({a}, -1, -2)"
    text = f"{left} @ {b}{'.T' * transB}"
    text = text if alpha == 1 else f"{alpha} * ({text})"
    if c and beta != 0:
        text += f" + {c.bare}" if beta == 1 else f" + {beta} * {c}"
    return text if is_float(a.dtype) else f"cast({text}, {a.dtype})"


def einsum(node: Node, *inputs: Value, equation: str) -> Result:
    formula = equation.replace(" ", "")
    if not re.fullmatch(r"[A-Za-z.,]*(->[A-Za-z.]*)?", formula):
        raise node.refuse(f"the equation {equation!r}")
    text = call("einsum", repr(formula), *inputs)
    return text if is_float(node.dtype) else f"cast({text}, {node.dtype})"


RULES: Mapping[str, Rule] = {
    "Det": in_f32(lambda node, x: f"det({x})"),
    "Einsum": einsum,
    "Gemm": gemm,
    "MatMul": lambda node, a, b: f"{a} @ {b}",
}
