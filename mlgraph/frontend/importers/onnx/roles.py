"""Tells the weights of a network from its other initialisers. ONNX itself has no word for the difference."""

from __future__ import annotations

import re
from typing import Literal

import numpy as np
from onnx import GraphProto

from mlgraph.core.elements import Array, has_floats

Role = Literal["weight", "untrained", "constant"]

_PYTORCH_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_UNNAMED = re.compile(r"val_\d+(_\d+)?|onnx::\w+|const_fold_opt__\d+")  # what exporters call a folded value


def declared_kinds(graph: GraphProto) -> dict[str, str]:
    """PARAMETER, BUFFER and so on, for the values of which PyTorch has said."""
    return {
        value.name: each.value
        for value in (*graph.input, *graph.value_info)
        for each in value.metadata_props
        if each.key == _PYTORCH_KIND
    }


def role_of(name: str, array: Array, kind: str | None) -> Role:
    if not has_floats(array) or not array.size:
        return "constant"
    if kind == "PARAMETER":
        return "weight"
    if not array.ndim:
        return "constant"
    # A folded value may be a transposed weight, but not if it is a scale, a zero state or a mask.
    if _UNNAMED.fullmatch(name) and ((array == array.flat[0]).all() or not np.isfinite(array).all()):
        return "constant"
    return "untrained" if kind else "weight"
