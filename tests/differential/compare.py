"""Checks generated programs on every device. For a long run:

python tests/differential/compare.py FIRST_SEED COUNT [DEVICES]

`reference` shares the gradient pass with the other devices, so derivatives are also checked against finite
differences, and against PyTorch where it is installed.
"""

import dataclasses
import importlib.util
import random
import sys
import traceback
import warnings
from collections import Counter

import numpy as np
from finite_differences import directional_derivatives
from halves import HALVES, assert_near, declared, retyped
from oracles import numpy_names, torch_names
from programs import generate

import mlgraph
from mlgraph.core.elements import NUMPY_TYPES, dtype_of
from mlgraph.transforms.pipeline import optional_rewrites


def check(chooser, devices, with_torch=False):
    """Returns what kind of program it was."""
    program = generate(chooser)
    names = sorted(optional_rewrites())
    disable = [chooser.choice(names) for _ in range(chooser.choice([0, 0, 1, 3]))]
    if "graph g" in program.mlg and chooser.randrange(2):
        disable.append("mlg-inline")
    if program.order > 1:
        program = _in_doubles(program)  # a second derivative can lose every digit of an f32
    half = chooser.choice([*HALVES, None, None, None, None]) if program.order < 2 else None
    try:
        expected = _on_device(program, "reference", [])
        _compare(expected, _in_python(program, numpy_names(), np.array), "NumPy", program.order > 0)
        if program.order:
            doubles = _in_doubles(program)
            ours = expected if program.order > 1 else _on_device(doubles, "reference", [])
            _check_derivatives(doubles, ours, with_torch)
        if half:
            _check_in_halves(program, half, expected, devices, disable)
        for device in [] if half else devices:
            _compare(_on_device(program, device, disable), expected, device)
    except Exception as error:
        if isinstance(error, mlgraph.CompileError) and "grad cannot tell which reads" in error.message:
            return "refused, as the spec says"
        shapes = {name: (each.dtype.name, each.shape) for name, each in program.arguments.items()}
        error.add_note(f"{program.mlg}\narguments: {shapes}\ndisabled: {disable}")
        raise
    updates = any(f"written('{name}'" in program.python for name in program.directions)
    return f"order {program.order}" + ", by an updated state" * updates + ", in halves" * bool(half)


def _check_in_halves(program, half, expected, devices, disable):
    """The narrowest float becomes the half, and the other f32. Small whole numbers stay exact."""
    dtypes = {"f32": half, "f64": "f32"}
    if not any(x.dtype == np.float32 for x in (program.arguments | program.states).values()):
        dtypes = {"f32": half, "f64": half}

    def narrowed(values):
        return {n: x.astype(NUMPY_TYPES[retyped(dtype_of(x.dtype), dtypes)]) for n, x in values.items()}

    arguments = narrowed(program.arguments)
    text = declared(retyped(program.mlg, dtypes), "f", arguments)
    program = dataclasses.replace(program, mlg=text, arguments=arguments, states=narrowed(program.states))
    ours = _on_device(program, "reference", [])
    if half == "bf16":  # a count or a sum may be beyond f16
        # The last results are totals of every element, which cancel and leave their roundings.
        count = len(ours) // 2 - len(program.states) - 2 * program.order
        assert_near(ours[:count], expected[:count], half, 8, "NumPy")
    for device in devices:
        assert_near(_on_device(program, device, disable), ours, half, 2, device)


def _check_derivatives(program, ours, with_torch):
    end = len(ours) // 2 - len(program.states)
    for order, (actual, expected, error) in enumerate(
        zip(ours[end - program.order : end], *directional_derivatives(program), strict=True), 1
    ):
        what = f"derivative {order}, with finite differences"
        np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=error, equal_nan=False, err_msg=what)
    if with_torch:  # which gives NaN for a slope that a `where` did not choose
        pairs = zip(_in_torch(program), ours, strict=True)
        _compare(ours, [np.where(np.isnan(theirs), mine, theirs) for theirs, mine in pairs], "PyTorch")


def _on_device(program, device, disable):
    """The results and the states after each of two calls."""
    with warnings.catch_warnings(action="ignore"):
        model = mlgraph.loads(program.mlg, device=device, disable=disable)
        for name, value in program.states.items():
            model.state[name] = value
        arguments = [each.copy() for each in program.arguments.values()]
        outcome = [
            x for _ in range(2) for x in (*model.f(*arguments), *(model.state[n] for n in program.states))
        ]
    for given, original in zip(arguments, program.arguments.values()):
        assert given.tobytes() == original.tobytes(), "an argument was written to"
    return outcome


def _in_doubles(program):
    def widened(x):
        return x.astype(np.float64) if x.dtype == np.float32 else x

    return dataclasses.replace(
        program,
        mlg=program.mlg.replace("f32", "f64"),
        python=program.python.replace("f32", "f64"),
        arguments={name: widened(value) for name, value in program.arguments.items()},
        states={name: widened(value) for name, value in program.states.items()},
    )


def _in_python(program, names, convert):
    names |= program.states
    exec(program.python, names)
    outcome = []
    for _ in range(2):
        names |= {name: convert(names[name]) for name in program.states}
        with np.errstate(all="ignore"):
            outcome += [
                *names["f"](*map(convert, program.arguments.values())),
                *(names[n] for n in program.states),
            ]
    return outcome


def _in_torch(program):
    import torch

    def leaf(x):
        """A gradient sees only its own call."""
        x = torch.as_tensor(x).detach().clone()
        return x.requires_grad_(x.is_floating_point())

    torch.set_num_threads(1)
    outcome = _in_python(program, torch_names(torch), leaf)
    return [each.detach().numpy() for each in outcome]


def _compare(actual, expected, who, lacks_gradients=False):
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        theirs, what = np.asarray(theirs), f"value {number}, with {who}"
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), what
        if ours.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs, what)
        elif not (lacks_gradients and np.isnan(theirs).all()):
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=5e-4 * scale, err_msg=what)


if __name__ == "__main__":
    first, count, devices = int(sys.argv[1]), int(sys.argv[2]), [*sys.argv[3:], "cpu,emulator"][0].split(",")
    kinds = Counter()
    for seed in range(first, first + count):
        try:
            kinds[check(random.Random(seed), devices, bool(importlib.util.find_spec("torch")))] += 1
        except Exception:
            kinds["failed"] += 1
            print(f"===== seed {seed}\n{traceback.format_exc(limit=-4)}", flush=True)
        if (done := seed + 1 - first) % 10 == 0 or done == count:
            print(f"from seed {first}: {done - kinds['failed']} passed, {kinds['failed']} failed", flush=True)
    print("\n".join(f"{number:6} {kind}" for kind, number in sorted(kinds.items())))
    sys.exit(bool(kinds["failed"]))
