"""Derivatives of a generated program by finite differences on a circle in the complex plane.

Samples of an analytic function round a small circle give its Taylor coefficients through one FFT, with
none of the cancellation that ruins real differences at fourth order. A program is analytic once its
choices are held still. Only whole numbers feed a choice, so rounding recovers the one made at the centre,
and a tie is shared evenly.
"""

from collections import Counter
from math import factorial

import numpy as np
from oracles import numpy_names

POINTS = 16
RADII = [0.05 / 4**number for number in range(16)]


class TooFar(Exception):
    """A whole number has moved so far that rounding might not find it again."""


def directional_derivatives(program):
    """Of the program's total along its directions, from the first order up, and bounds on their errors."""
    for radius in RADII:
        try:
            totals = _totals(program, radius * np.exp(2j * np.pi * np.arange(POINTS) / POINTS))
        except TooFar:
            continue
        coefficients = np.fft.fft(totals) / POINTS
        noise = max(np.abs(coefficients[-4:]).max(), 1e-15 * max(1, np.abs(totals).max()))
        if noise < 1e-12 * max(1, np.abs(totals).max()):
            orders = np.arange(1, program.order + 1)
            scales = np.array([factorial(order) / radius**order for order in orders])
            return coefficients[orders].real * scales, 20 * noise * scales
    raise AssertionError("the differences do not converge")


def _totals(program, steps):
    _, writes = _run(program, 0, None)
    return np.array([_run(program, step, writes)[0] for step in steps])


def _run(program, step, last_writes):
    """A state's present value is that of its last write, so that is where its step goes."""
    writes = Counter()

    def moved(name, value):
        value = np.asarray(value)
        if value.dtype.kind == "f":
            value = value.astype(complex)
        is_present = last_writes is not None and writes[name] == last_writes[name]
        return value + step * program.directions[name] if is_present and name in program.directions else value

    def written(name, value):
        writes[name] += 1
        return moved(name, value)

    names = analytic_names() | {name: moved(name, value) for name, value in program.states.items()}
    names["written"] = written
    exec(program.python, names)
    with np.errstate(all="ignore"):
        results = names["f"](*(moved(*each) for each in program.arguments.items()))
    return results[-1 - program.order], writes


def _whole(x):
    x = np.asarray(x)
    if x.dtype.kind != "c":
        return x
    if np.abs(x - np.rint(x.real)).max(initial=0) > 0.25:
        raise TooFar
    return np.rint(x.real)


def analytic_names():
    real = numpy_names()

    def is_moving(*values):
        return any(np.iscomplexobj(each) for each in values)

    def extremum(name, wins):
        def choose(x, y):
            if not is_moving(x, y):
                return real[name](x, y)
            return np.where(_whole(x) == _whole(y), (x + y) / 2, np.where(wins(_whole(x), _whole(y)), x, y))

        return choose

    def extreme(name):
        def reduce(x, axis, keepdims):
            if not is_moving(x):
                return real[name](x, axis, keepdims)
            tied = _whole(x) == real[name](_whole(x), axis, True)
            return np.mean(x, tuple(axis), keepdims=keepdims, where=tied)

        return reduce

    def running(name):
        def scan(x, axis):
            """The latest of tied elements is the one that moves."""
            positions = np.indices(x.shape)[axis] * (_whole(x) == real[name](_whole(x), axis))
            return np.take_along_axis(x, np.maximum.accumulate(positions, axis), axis)

        return scan

    def total(x, axis=None, keepdims=False):
        return np.sum(x, axis and tuple(axis), complex if is_moving(x) else np.int64, keepdims=keepdims)

    def cast(x, dtype):
        return np.asarray(x, complex) if dtype is complex else real["cast"](_whole(x), dtype)

    def softmax(x, axis):
        weights = np.exp(x - x.real.max(axis, keepdims=True))
        return weights / weights.sum(axis, keepdims=True)

    maximum, minimum = extremum("maximum", np.greater), extremum("minimum", np.less)
    return real | {
        "f32": complex,
        "f64": complex,
        "whole": _whole,
        "cast": cast,
        "maximum": maximum,
        "minimum": minimum,
        "clip": lambda x, low, high: minimum(maximum(x, low), high),
        "abs": lambda x: x * np.sign(_whole(x)) if is_moving(x) else np.abs(x),
        "max": extreme("max"),
        "min": extreme("min"),
        "sum": total,
        "cumsum": lambda x, axis: np.cumsum(x, axis) if is_moving(x) else real["cumsum"](x, axis),
        "cumprod": lambda x, axis: np.cumprod(x, axis) if is_moving(x) else real["cumprod"](x, axis),
        "cummax": running("cummax"),
        "cummin": running("cummin"),
        "softmax": softmax,
        "argmax": lambda x, axis: np.argmax(_whole(x), axis),
        "argsort": lambda x, axis: real["argsort"](_whole(x), axis),
        "sort": lambda x, axis: np.take_along_axis(x, real["argsort"](_whole(x), axis), axis),
    }
