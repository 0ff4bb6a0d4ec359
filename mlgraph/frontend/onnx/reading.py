"""Reads an ONNX file and the external data that it names."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from mlgraph.errors import InputError


def read_model(path: str, content: bytes) -> tuple[onnx.ModelProto, list[str]]:
    """The model with all its data in memory, and the other files that the data came from."""
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        raise InputError(f"cannot read {path}: it is damaged, or is not an ONNX model") from None
    if not model.graph.output:
        raise InputError(f"cannot read {path}: it holds no ONNX graph with outputs")
    folder, files = os.path.dirname(os.path.abspath(path)), set()
    bodies = [tensor for function in model.functions for tensor in _tensors_of(function.node)]
    for tensor in [*model.graph.initializer, *_tensors_of(model.graph.node), *bodies]:
        if external_data_helper.uses_external_data(tensor):
            location = next((each.value for each in tensor.external_data if each.key == "location"), "")
            try:  # this refuses a location outside the model's folder
                external_data_helper.load_external_data_for_tensor(tensor, folder)
            except (OSError, ValueError, onnx.checker.ValidationError) as error:
                raise InputError(f"cannot read {location}, the external data of {path}: {error}") from None
            tensor.data_location = onnx.TensorProto.DEFAULT
            files.add(os.path.join(folder, location))
    return model, sorted(files)


def _tensors_of(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            elif attribute.HasField("g"):
                yield from attribute.g.initializer
                yield from _tensors_of(attribute.g.node)
