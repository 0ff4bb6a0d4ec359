"""Recurrent layers. Each becomes a call of `recurrent`, which loops over one of the three kinds of step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

from mlgraph.frontend.importers.onnx.halves import in_f32
from mlgraph.frontend.importers.onnx.node import Flag, Node, Result, Rule, call
from mlgraph.frontend.importers.onnx.values import Shaped, Value

Direction = Literal["forward", "reverse", "bidirectional"]

_ACTIVATIONS = ("relu", "sigmoid", "tanh")


def _layer(
    node: Node,
    step: str,
    inputs: Sequence[Value | None],
    starts: Sequence[Value | None],
    activations: Sequence[str],
    usual: Sequence[str],
    direction: Direction,
    layout: int,
    clip: float | None,
    peepholes: Value | None = None,
) -> list[Result]:
    x, weight, recurrence, bias, lengths = inputs
    assert x and weight and recurrence
    sides = 2 if direction == "bidirectional" else 1
    if unknown := sorted({each for each in activations if each.lower() not in _ACTIVATIONS}):
        raise node.refuse(f"the activation {', '.join(unknown)}")
    names, count = [each.lower() for each in activations or [*usual] * sides], len(usual)
    if len(names) < count * sides:
        raise node.refuse(f"{len(names)} activations")
    (steps, batch), hidden = x.shape[1::-1] if layout else x.shape[:2], recurrence.shape[2]

    def swapped(text: object) -> str:
        return f"swapaxes({text}, 0, 1)" if layout else str(text)

    runs = []
    for side in range(sides):
        own = [f"{each}[{side}]" if each else None for each in (weight, recurrence, bias, peepholes)]
        carried = [
            f"{swapped(each)}[{side}]" if each else f"zeros({[batch, hidden]}, {x.dtype})" for each in starts
        ]
        text = call(
            "recurrent",
            step,
            swapped(x),
            f"[{', '.join(carried)}]",
            *own,
            f"[{', '.join(names[side * count : (side + 1) * count])}]",
            limit=(clip, None),
            lengths=(lengths, None),
            backward=(direction == "reverse" or side == 1, False),
        )
        runs.append(node.let("run", text))

    def stacked(item: int, axis: int) -> str:
        return f"stack([{', '.join(f'{run}[{item}]' for run in runs)}], {axis})"

    if layout:
        every = Shaped(f"transpose({stacked(0, 1)}, [2, 0, 1, 3])", [batch, steps, sides, hidden])
    else:
        every = Shaped(stacked(0, 1), [steps, sides, batch, hidden])
    shape = [batch, sides, hidden] if layout else [sides, batch, hidden]
    return [every, *(Shaped(stacked(1 + n, layout), shape) for n in range(len(starts)))]


@in_f32
def rnn(
    node: Node,
    *inputs: Value | None,
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: Flag = 0,
) -> list[Result]:
    given = [*inputs, None, None, None]
    return _layer(node, "rnn_step", given[:5], given[5:6], activations, ["tanh"], direction, layout, clip)


@in_f32
def gru(
    node: Node,
    *inputs: Value | None,
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: Flag = 0,
    linear_before_reset: int = 0,
) -> list[Result]:
    given, step = [*inputs, None, None, None], "gru_step" if linear_before_reset else "reset_first_gru_step"
    return _layer(
        node, step, given[:5], given[5:6], activations, ["sigmoid", "tanh"], direction, layout, clip
    )


@in_f32
def lstm(
    node: Node,
    *inputs: Value | None,
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: Literal[0] = 0,
    layout: Flag = 0,
) -> list[Result]:
    given, usual = [*inputs, *[None] * 5], ["sigmoid", "tanh", "tanh"]
    return _layer(
        node, "lstm_step", given[:5], given[5:7], activations, usual, direction, layout, clip, given[7]
    )


RULES: Mapping[str, Rule] = {"GRU": gru, "LSTM": lstm, "RNN": rnn}
