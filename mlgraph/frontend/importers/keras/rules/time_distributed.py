"""TimeDistributed, which calls a layer on each step of a sequence.

Most layers treat each sample alone, so the steps can join the batch. The others, such as batch norm as it
trains, are called once for each step, as Keras calls them.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

import keras

from mlgraph.frontend.importers.keras.calls import Call, RefusalError, Result, Rule, Tensor
from mlgraph.frontend.importers.keras.variables import layers_in


def time_distributed(call: Call) -> str:
    inner, x, script = call.layer.layer, call.x, call.walker.script
    if len(call.results) != 1:
        raise RefusalError("TimeDistributed with several results")
    if type(inner) is keras.layers.Dense:
        return call.walker.expression(call.inner(inner, x.cast("f32")))
    mask = call.mask if "mask" in inspect.signature(inner.call).parameters else None
    if all(map(_treats_samples_alone, layers_in(inner))):
        steps = call.let("steps", f"time_into_batch({x})")
        return f"time_out_of_batch({_applied(call, steps, mask and f'time_into_batch({mask})')}, {x})"

    def at(step: object) -> Tensor:
        return _applied(call, call.let("step", f"{x}[:, {step}]"), mask and f"{mask}[:, {step}]")

    # The first step comes before the loop, since its result gives the shape of them all.
    outputs = call.let("steps", f"repeat({at(0)}[:, None], {x}.shape[1], 1)")
    counter, body = script.fresh("t"), list[ast.stmt]()
    with script.block(body):
        script.write(f"{outputs}[:, {counter}] = {at(counter)}")
    script.compound(f"for {counter} in range(1, {x}.shape[1])", body)
    return outputs


def _applied(call: Call, step: str, mask: str | None) -> Tensor:
    x, (rank, dtype) = Tensor(step, call.x.rank - 1, call.x.dtype, mask), call.results[0]
    takes_indices = isinstance(call.layer.layer, keras.Model | keras.layers.Embedding)
    inner = call.inner(call.layer.layer, x if takes_indices else x.cast(dtype), [Result(rank - 1, dtype)])
    return call.walker.apply(inner)[0].cast(dtype)


def _treats_samples_alone(layer: Any) -> bool:
    if isinstance(layer, keras.layers.BatchNormalization):
        return not layer.trainable
    axes = keras.tree.flatten(getattr(layer, "axis", -1))
    if not all(axis is not None and (axis > 0 or axis == -1) for axis in axes):
        return False  # it may work across the batch
    has_operations = any(not isinstance(each, keras.Layer) for each in getattr(layer, "operations", ()))
    return not (has_operations or getattr(layer, "stateful", False) or getattr(layer, "noise_shape", None))


def masks(call: Call) -> Sequence[str | None]:
    return [call.mask]


RULES = MappingProxyType({"TimeDistributed": Rule(time_distributed, "layer", masks=masks)})
