"""Reads an ONNX file and the external data that it names."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from mlgraph.core.errors import InputError
from mlgraph.frontend.importers.formats import Imported, Reading
from mlgraph.frontend.importers.onnx.model import translate

_ADVICE = "Check this against your network: exporters drop zero biases and freeze batch norm (docs/onnx.md)."


def read(path: str, content: bytes) -> Reading:
    model, external = _read_model(path, content)
    warnings = []
    if model.producer_name == "tf2onnx":  # on PyTorch, Keras leaves no mark on what it exports
        warnings.append(
            f"if {path} comes from Keras, import its .keras file instead: "
            "Keras's export changes what there is to train (docs/keras.md)"
        )

    def imported(weights_file: str) -> Imported:
        text, arrays, trained, untrained, legend, *_ = translate(model, path, weights_file)
        return Imported(text, arrays, trained, untrained, [_ADVICE], warnings, legend)

    return Reading(external, imported)


def _read_model(path: str, content: bytes) -> tuple[onnx.ModelProto, list[str]]:
    """The model with all its data in memory, and the other files that the data came from."""
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        raise InputError(f"cannot read {path}: it is damaged, or is not an ONNX model") from None
    if not model.graph.output:
        raise InputError(f"cannot read {path}: it holds no ONNX graph with outputs")
    files = set()
    bodies = [tensor for function in model.functions for tensor in _tensors_of(function.node)]
    for tensor in [*model.graph.initializer, *_tensors_of(model.graph.node), *bodies]:
        if external_data_helper.uses_external_data(tensor):
            location = next((each.value for each in tensor.external_data if each.key == "location"), "")
            try:
                files.add(str(_load_external(tensor, Path(path).absolute(), location)))
            except (OSError, ValueError, onnx.checker.ValidationError) as error:
                raise InputError(f"cannot read {location}, the external data of {path}: {error}") from None
    return model, sorted(files)


def _load_external(tensor: onnx.TensorProto, model: Path, location: str) -> Path:
    """Gives the file as the model names it. A model must not be able to read its user's other files.

    In a download cache, the model and its data are both links into one store. So a link may lead into the
    folder that the model is in, or into the one that the model's own link leads to, and nowhere else.
    """
    relative = Path(os.path.normpath(location))
    if relative.is_absolute() or ".." in relative.parts:
        raise ValueError("it lies outside the model's folder")
    named = model.parent / relative
    target = Path(os.path.realpath(named, strict=True))
    if not any(map(target.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
        raise ValueError(f"it is a link to {target}, outside the model's folder; copy it beside the model")
    for entry in tensor.external_data:
        if entry.key == "location":
            entry.value = target.name  # onnx follows no links
    external_data_helper.load_external_data_for_tensor(tensor, str(target.parent))
    tensor.data_location = onnx.TensorProto.DEFAULT
    return named


def _tensors_of(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            elif attribute.HasField("g"):
                yield from attribute.g.initializer
                yield from _tensors_of(attribute.g.node)
