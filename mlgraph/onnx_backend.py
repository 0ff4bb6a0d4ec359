"""ONNX's standard back-end interface. An input that decides a shape is bound when a call first gives it."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mlgraph.api.bounds import checked_bounds
from mlgraph.api.imported import TranslatedSource, write_weights
from mlgraph.api.model import Model, loads, model_of
from mlgraph.core.elements import Array
from mlgraph.core.errors import DeviceError, Error, InputError
from mlgraph.frontend.importers.onnx import (
    Narrow,
    Translation,
    UndecidedError,
    held,
    inputs_of,
    sizes_of,
    translate,
)

# isort: split
# The import above has said what to install if these are missing.
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

__all__ = [
    "MlgraphBackend",
    "PreparedModel",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]


class PreparedModel(BackendRep):
    def __init__(self, model: onnx.ModelProto, device: str, options: Mapping[str, Any]) -> None:
        self._model, self._device, self._options = model, device, options
        self._inputs = inputs_of(model)
        self._bounded = {name for name, _ in checked_bounds(options.get("bounds") or {})}
        self._results = namedtupledict("Outputs", [each.name for each in model.graph.output])
        self._scratch = tempfile.TemporaryDirectory(prefix="mlgraph-")
        self._general: Model | None = None  # serves every call, if no input decides a shape
        self._deciding: frozenset[str] = frozenset()
        self._bound: dict[object, tuple[Model, frozenset[str]]] = {}
        self._narrow: Sequence[Narrow | None] = ()  # the results' types, which no input changes
        with contextlib.suppress(UndecidedError):
            translation = translate(model, "the model", str(self._weights))
            if not translation.deciding:
                self._general = self._loaded(translation)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a list in the model's order, a mapping by name, or the one array."""
        if kwargs:
            raise InputError(f"run has no option '{next(iter(kwargs))}'", hint="give options to prepare")
        given = self._named(inputs)
        model, bound = (self._general, frozenset[str]()) if self._general else self._specialised(given)
        results = model.main(*(array for name, array in given.items() if name not in bound))
        pairs = zip(results if isinstance(results, tuple) else [results], self._narrow)
        return tuple.__new__(self._results, [_in_onnx_type(*each) for each in pairs])

    @property
    def _weights(self) -> Path:
        return Path(self._scratch.name, f"{len(self._bound)}.safetensors")

    def _loaded(self, translation: Translation) -> Model:
        write_weights(self._weights, translation.arrays)
        self._narrow = translation.narrow
        options = dict(self._options)
        consts = options.pop("consts", None) or {}
        source = partial(TranslatedSource, "<string>", translation.text, translation.legend, consts)
        return model_of(source, self._device, **options)

    def _specialised(self, given: Mapping[str, Array]) -> tuple[Model, frozenset[str]]:
        def key() -> object:
            values = [(name, given[name].dtype.str, given[name].tobytes()) for name in sorted(self._deciding)]
            return *map(self._static_sizes, self._inputs, given.values()), *values

        if key() not in self._bound:
            translation = translate(self._model, "the model", str(self._weights), given, self._bounded)
            self._deciding |= translation.deciding
            self._bound[key()] = self._loaded(translation), translation.deciding
        return self._bound[key()]

    def _static_sizes(self, input_: onnx.ValueInfoProto, array: Array) -> tuple[int | None, ...]:
        axes = {axis for axis, name in enumerate(sizes_of(input_)) if name in self._bounded}
        return tuple(None if axis in axes else size for axis, size in enumerate(array.shape))

    def _named(self, inputs: Any) -> dict[str, Array]:
        names = [each.name for each in self._inputs]
        if not isinstance(inputs, Mapping):
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(inputs) != len(names):
                raise InputError(f"the model takes {len(names)} inputs, not {len(inputs)}")
            inputs = dict(zip(names, inputs))
        if set(inputs) != set(names):
            raise InputError(f"the model's inputs are {', '.join(names)}, not {', '.join(map(str, inputs))}")
        return {name: held(np.asarray(inputs[name])) for name in names}


class MlgraphBackend(Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """`device` is ONNX's `CPU`, `CUDA` or `CUDA:N`, or one of mlgraph's. The rest go to `load`."""
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}  # a test's
        return PreparedModel(model, _device(device), options)

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except Error:
            return False
        return True

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs)))
        typed = [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(each.dtype), each.shape
            )
            for name, each in arrays.items()
        ]
        outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = onnx.helper.make_opsetid("", kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], "node", typed, outputs), opset_imports=[opset]
        )
        return cls.prepare(model, device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            loads("graph main() { return zeros([]) }", _device(device)).main()
        except (DeviceError, InputError):
            return False
        return True


def _in_onnx_type(result: Array, narrow: Narrow | None) -> Array:
    return np.asarray(result, np.float32).astype(narrow.numpy) if narrow else result


def _device(name: str) -> str:
    return name.lower().replace("cuda", "gpu")


is_compatible = MlgraphBackend.is_compatible
prepare = MlgraphBackend.prepare
run_model = MlgraphBackend.run_model
run_node = MlgraphBackend.run_node
supports_device = MlgraphBackend.supports_device
