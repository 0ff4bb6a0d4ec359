"""Checks programs that nest derivatives, `vmap`, `recompute` and `custom_gradient`. For a long run:

python tests/differential/transformations.py FIRST_SEED COUNT [DEVICES]

The oracle is eager PyTorch where it is installed, and otherwise NumPy with finite differences. In both,
`vmap` is a loop.
"""

import dataclasses
import importlib.util
import random
import sys
import traceback
import warnings
from collections import Counter

import numpy as np
from finite_differences import RADII, TooFar, analytic_names
from halves import HALVES, assert_near, declared, retyped
from nested_programs import generate
from oracles import torch_names

import mlgraph
from mlgraph.transforms.pipeline import optional_rewrites

TURNS = np.array([1, 1j, -1, -1j])


def check(seed, devices, with_torch=False):
    """Returns what the program was checked against."""
    chooser = random.Random(seed)
    program = generate(chooser)
    options = chooser.choice([{}, {"tape_bytes": 0}, {"tape_bytes": chooser.choice([100, 400, 2000])}])
    names = sorted(optional_rewrites())
    options["disable"] = [chooser.choice(names) for _ in range(chooser.choice([0, 0, 1, 3]))]
    options["disable"] += ["mlg-inline"] * (chooser.randrange(6) == 0)
    in_singles = program.order < 2 and chooser.randrange(3) == 0  # a second derivative can lose every digit
    half = None if in_singles else chooser.choice([*HALVES, None, None, None, None])
    try:
        ours = _on_device(program, "reference", options)
        assert all(np.isfinite(each).all() for each in ours), f"not finite: {ours}"
        if with_torch:
            oracle, expected, tolerance = "PyTorch", _in_torch(program), 1e-10
        else:
            oracle, expected, tolerance = "finite differences", _by_differences(program), 1e-6
        if expected is not None:
            _compare(ours, expected, tolerance, oracle)
        if half and devices:
            _check_in_halves(program, half, ours, devices, options)
        for device in [] if half else devices:
            if in_singles:
                _compare(_on_device(_in_singles(program), device, options), ours, 5e-4, f"{device} in f32")
            elif device != "reference":
                _compare(_on_device(program, device, options), ours, 1e-10, device)
    except Exception as error:
        given = {name: each.tolist() for name, each in (program.arguments | program.states).items()}
        error.add_note(f"{program.mlg}\nplan: {program.plan}\ngiven: {given}\noptions: {options}")
        raise
    return f"order {program.order}, against {'other devices alone' if expected is None else oracle}"


def _check_in_halves(program, half, exact, devices, options):
    arguments, states = (
        {n: x.astype(HALVES[half]) for n, x in each.items()} for each in (program.arguments, program.states)
    )
    text = declared(retyped(program.mlg, {"f64": half}), "f", arguments)
    program = dataclasses.replace(program, mlg=text, arguments=arguments, states=states)
    ours = _on_device(program, "reference", options)
    if half == "f16" and program.order < 2:
        assert_near(ours, exact, half, 16, "f64")
    for device in devices:
        assert_near(_on_device(program, device, options), ours, half, 4, device)


def _in_singles(program):
    return dataclasses.replace(
        program,
        mlg=program.mlg.replace("f64", "f32"),
        arguments={name: value.astype(np.float32) for name, value in program.arguments.items()},
        states={name: value.astype(np.float32) for name, value in program.states.items()},
    )


def _on_device(program, device, options):
    """A first call, which goes other ways, leaves its values on the tapes."""
    with warnings.catch_warnings(action="ignore"):
        model = mlgraph.loads(program.mlg, device=device, **options)
        for name, value in program.states.items():
            model.state[name] = value
        model.f(*(np.asarray(1 - each) for each in program.arguments.values()))
        results = model.f(*program.arguments.values())
    return [np.asarray(each, np.float64 if each.dtype == np.float32 else None) for each in results]


def _compare(actual, expected, tolerance, who):
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        error, what = tolerance * np.abs(theirs).max(initial=1), f"value {number}, with {who}"
        np.testing.assert_allclose(ours, theirs, 0, error, equal_nan=False, err_msg=what, strict=True)


def _in_python(program, names, convert):
    """`names` has `jacobian`, and what is needed to make the rest from it."""

    def vmap(f, in_axes, out_axes):
        def mapped(*arguments):
            pairs = list(zip(arguments, in_axes, strict=True))
            count = next(x.shape[axis] for x, axis in pairs if axis is not None)
            rows = [
                f(*(x if axis is None else names["moveaxis"](x, axis, 0)[row] for x, axis in pairs))
                for row in range(count)
            ]
            if isinstance(out_axes, int):
                return names["stack"](rows, out_axes)
            return tuple(map(names["stack"], zip(*rows), out_axes))

        return mapped

    def digest(x):
        places = np.arange(np.prod(x.shape), dtype=np.float64).reshape(x.shape)
        return names["sin"](x + convert(places)).mean()

    def grad(f, variables):
        return names["vjp"](f, variables, [convert(np.array(1.0))])

    def hessian(f, variables):
        return names["jacobian"](lambda *moved: grad(f, moved), variables)

    names |= {"vmap": vmap, "digest": digest, "grad": grad, "hessian": hessian, "recompute": lambda f: f}
    names |= {name: convert(value) for name, value in program.states.items()}
    exec(program.python, names)
    return names["f"](*map(convert, program.arguments.values()))


def _by_differences(program):
    """On circles that shrink until two agree. None if that cannot tell what the program gives."""
    if program.has_false_rule and program.order:
        return None

    def complex_of(x):
        return x.astype(complex)

    last = None
    for radius in RADII[1:6]:
        try:
            outcome = map(np.asarray, _in_python(program, _difference_names(radius), complex_of))
        except TooFar:
            continue
        outcome = [each.real if each.dtype.kind == "c" else each for each in outcome]
        if last and all(np.allclose(a, b, 0, 1e-6 * np.abs(b).max(initial=1)) for a, b in zip(last, outcome)):
            return outcome
        last = outcome
    return None


def _difference_names(radius):
    def jvp(f, variables, tangents):
        length = max(1, *(np.abs(each).max() for each in tangents))
        samples = [
            f(*(x + turn * radius / length * v for x, v in zip(variables, tangents, strict=True)))
            for turn in TURNS
        ]
        return [np.tensordot(length / (4 * radius * TURNS), np.stack(each), 1) for each in zip(*samples)]

    def jacobian(f, variables):
        def by(number, x):
            zeros = [np.zeros_like(each) for each in variables]
            columns = [
                jvp(f, variables, [*zeros[:number], unit.reshape(x.shape), *zeros[number + 1 :]])
                for unit in np.eye(x.size)
            ]
            return [np.stack(each, -1).reshape(each[0].shape + x.shape) for each in zip(*columns)]

        return list(zip(*(by(*each) for each in enumerate(variables))))

    def vjp(f, variables, weights):
        rows = zip(weights, jacobian(f, variables), strict=True)
        return [sum(each) for each in zip(*([np.tensordot(u, x, u.ndim) for x in row] for u, row in rows))]

    return analytic_names() | {
        "jvp": jvp,
        "vjp": vjp,
        "jacobian": jacobian,
        "custom_gradient": lambda f, rule: f,
        "stack": np.stack,
        "moveaxis": np.moveaxis,
    }


def _in_torch(program):
    import torch

    def fresh(x):
        """A variable of its own, through which outer derivatives still pass."""
        return x + torch.zeros_like(x, requires_grad=True)

    def pulled_back(results, variables, weights):
        total = sum((y * u).sum() for y, u in zip(results, weights, strict=True))
        return torch.autograd.grad(fresh(total), variables, create_graph=True, materialize_grads=True)

    def vjp(f, variables, weights):
        variables = list(map(fresh, variables))
        return pulled_back(f(*variables), variables, weights)

    def jvp(f, variables, tangents):
        """The transpose of `vjp`, which is what it means for a custom gradient."""
        variables = list(map(fresh, variables))
        results = f(*variables)
        weights = [torch.zeros_like(each, requires_grad=True) for each in results]
        return pulled_back(pulled_back(results, variables, weights), weights, tangents)

    def jacobian(f, variables):
        def of(y):
            rows = [pulled_back([each], variables, [1]) for each in y.reshape(-1)]
            return [torch.stack(each).reshape(y.shape + each[0].shape) for each in zip(*rows)]

        variables = list(map(fresh, variables))
        return [of(y) for y in f(*variables)]

    def custom_gradient(f, rule):
        class Custom(torch.autograd.Function):
            @staticmethod
            def forward(context, *arguments):
                with torch.enable_grad():
                    results = f(*(each.detach() for each in arguments))
                is_single = not isinstance(results, tuple)
                results = tuple(each.detach().clone() for each in ([results] if is_single else results))
                context.save_for_backward(*arguments, *results)
                return results[0] if is_single else results

            @staticmethod
            def backward(context, *gradients):
                saved = context.saved_tensors
                slopes = iter(rule(*saved, *gradients))
                arguments = saved[: -len(gradients)]
                return tuple(next(slopes) if x.is_floating_point() else None for x in arguments)

        return Custom.apply

    torch.set_num_threads(1)
    names = torch_names(torch) | {
        "jvp": jvp,
        "vjp": vjp,
        "jacobian": jacobian,
        "custom_gradient": custom_gradient,
        "mean": torch.mean,
        "stack": torch.stack,
        "moveaxis": torch.moveaxis,
        "array": lambda x, dtype: torch.tensor(x, dtype=dtype),
    }
    return [each.detach().numpy() for each in _in_python(program, names, torch.tensor)]


if __name__ == "__main__":
    first, count, devices = int(sys.argv[1]), int(sys.argv[2]), [*sys.argv[3:], "cpu,emulator"][0].split(",")
    kinds = Counter()
    for seed in range(first, first + count):
        try:
            kinds[check(seed, devices, bool(importlib.util.find_spec("torch")))] += 1
        except Exception:
            kinds["failed"] += 1
            print(f"===== seed {seed}\n{traceback.format_exc(limit=-4)}", flush=True)
        if (done := seed + 1 - first) % 10 == 0 or done == count:
            print(f"from seed {first}: {done - kinds['failed']} passed, {kinds['failed']} failed", flush=True)
    print("\n".join(f"{number:6} {kind}" for kind, number in sorted(kinds.items())))
    sys.exit(bool(kinds["failed"]))
