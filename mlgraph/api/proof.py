"""Tries a card's tensor cores on known products, before a process first relies on them.

The emulator could share a misreading of PTX with the compiler. So the trial is a program like any other: it
goes through the very schedules that it vouches for, in each layout, and NumPy has the answer. The cache keeps
its plan and its code, but never its verdict.
"""

from __future__ import annotations

import re
import warnings
from functools import cache

import numpy as np

from mlgraph.api.devices import Device
from mlgraph.api.notices import Notices
from mlgraph.api.planner import Planner, Settings
from mlgraph.api.source import Request, TextSource
from mlgraph.core.errors import Error
from mlgraph.core.plan import Plan
from mlgraph.core.signature import Dense
from mlgraph.core.target import TAPE_BYTES
from mlgraph.exec.memory import aligned_copy
from mlgraph.exec.storage.cache import Cache
from mlgraph.exec.storage.store import Store

# The sizes fill no tile, so some copies bring zeros. One operand passes through registers.
# Attention has enough keys to get its own schedule, which turns sums into an operand.
PROGRAM = """graph prove(a, b, q, k, v) {
    straight = matmul(a, b, dtype=f32)
    turned = matmul(b.T, -a.T, dtype=f32)
    return straight, turned, cast(attention(q, k, v), f32)
}"""
SHAPES = {"a": (56, 72), "b": (72, 40), "q": (40, 32), "k": (2048, 32), "v": (2048, 32)}
ATTENTION_ERROR = 0.03  # its weights are rounded. The products are of small integers, and exact


def can_run(plan: Plan, device: Device) -> bool:
    """Whether the device has proved each format in which the plan uses tensor cores. Warns once if not."""
    if device.kind != "gpu":
        return True
    formats = set(re.findall(r"mma\.sync[\w.]*\.f32\.(b?f16|tf32)\.", plan.cuda))
    return all(is_proved(device.ordinal, each) for each in sorted(formats))


@cache
def is_proved(ordinal: int, format_: str) -> bool:
    """Raises a DeviceError if the card runs nothing at all, which is no verdict on its tensor cores."""
    device = Device(f"gpu:{ordinal}", Cache())
    with device.gpu.session():
        device.gpu.probe()
    try:
        fault = None if passes_trial(device, format_) else "gave a wrong answer"
    except Error as error:
        fault = f"failed ({error.message})"
    if fault:
        warnings.warn(
            f"a known product in {format_} {fault} on the tensor cores of gpu:{ordinal}, so the slower plain "
            "schedules are used; please report this, with the output of `mlgraph doctor`",
            stacklevel=1,
        )
    return not fault


def passes_trial(device: Device, format_: str) -> bool:
    dtype, random = "f32" if format_ == "tf32" else format_, np.random.default_rng(0)
    operands = {name: random.integers(-2, 3, shape).astype(np.float32) for name, shape in SHAPES.items()}
    settings = Settings(0, 1, False, (), TAPE_BYTES, "tf32", check_nan=False, verify="")
    source = TextSource("<proof>", PROGRAM, {}, Cache())
    planner = Planner(source, device, settings, Notices())
    plan = planner.plan(Request("prove", tuple((x, Dense(dtype, shape)) for x, shape in SHAPES.items())))
    arguments = {name: aligned_copy(x, dtype) for name, x in operands.items()}
    straight, turned, attended = device.executable(plan, Store((), source.versions), 1).run(arguments)

    a, b, q, k, v = operands.values()
    weights = np.exp(q @ k.mT / np.sqrt(q.shape[-1]))
    is_near = np.abs(attended - weights @ v / weights.sum(-1, keepdims=True)) <= ATTENTION_ERROR
    return np.array_equal(straight, a @ b) and np.array_equal(turned, -(a @ b).T) and bool(is_near.all())
