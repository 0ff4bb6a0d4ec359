"""Checks generated programs with bounded sizes against their static selves on `reference`. For a long run:

python tests/differential/sizes.py FIRST_SEED COUNT [DEVICES]

One compile serves every call. The first is at the bounds and full of NaNs, so that stale padding is NaN. Each
argument ends at a protected page, so a kernel that reads past one ends the process, and names the seed.
A derivative is compared wherever the static one is a number.
"""

import ctypes
import faulthandler
import mmap
import random
import sys
import traceback
import warnings
from collections import Counter

import numpy as np
from sized_programs import generate

import mlgraph
from mlgraph.core.elements import NUMPY_TYPES
from mlgraph.transforms.pipeline import optional_rewrites

TOLERANCES = {"f32": 2e-3, "f64": 1e-7}


def before_a_protected_page(array):
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + room)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[room - array.nbytes : room].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def sizes_to_try(chooser, bounds):
    """The largest first. The last has a size of 0."""

    def odd(bound):
        return min(bound, chooser.randrange(bound + 1) | 1)

    between = {name: odd(bound) for name, bound in bounds.items()}
    mixed = {
        name: chooser.choice([1, 1, min(2, bound), bound - 1 or 1, bound]) for name, bound in bounds.items()
    }
    return [bounds, between, mixed, between | {chooser.choice(list(bounds)): 0}]


def arguments_for(rng, program, sizes, fill=None):
    def array(dtype, shape):
        shape = [int(sizes.get(size, size)) for size in shape]
        if dtype in ("i64", "i8", "bool"):
            return rng.integers(0, {"i64": 1000, "i8": 3, "bool": 2}[dtype], shape)
        real, imaginary = rng.normal(size=[2, *shape]) if fill is None else np.full([2, *shape], fill)
        return real + 1j * imaginary if dtype == "c64" else real

    arrays = [np.asarray(array(*each)).astype(NUMPY_TYPES[each[0]]) for each in program.parameters]
    return [np.array(rng.integers(-3, max(sizes.values()) + 2)), *arrays]


def outcome_of(model, arguments):
    """The results, and then the state."""
    model.state["total"] = np.arange(3.0)
    return [*model.main(*arguments), model.state["total"]]


def expected_of(program, static, arguments):
    """None if these sizes are too small for the static program."""
    try:
        outcome = outcome_of(static, arguments)
    except mlgraph.CompileError as error:
        if "of an empty axis" in error.message or "a window of" in error.message:
            return None
        raise
    for number, selection in enumerate(program.selections):
        outcome[number] = eval(selection, vars(np) | {"x": outcome[number], "k": int(arguments[0])})
    return outcome


def compare(program, actual, expected, what):
    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        message = f"result {number} {what}"
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (
            f"{message}: {got.shape}, {wanted.shape}"
        )
        is_finite = np.isfinite(wanted)
        compared = is_finite | (number < program.values)
        error = TOLERANCES[program.real] * np.abs(wanted[is_finite]).max(initial=1)
        np.testing.assert_allclose(got[compared], wanted[compared], 0, error, err_msg=message)


def check(seed, devices):
    """Gives what kind of program it was."""
    chooser, rng = random.Random(seed), np.random.default_rng(seed)
    program = generate(chooser)
    disable = [chooser.choice(sorted(optional_rewrites())) for _ in range(chooser.choice([0, 0, 0, 2]))]
    options = {"disable": disable + ["mlg-inline"] * (chooser.randrange(8) == 0), "bounds": program.bounds}
    options |= chooser.choice([{}, {}, {}, {"tape_bytes": 0}]) | {"threads": chooser.choice([1, 2, 3])}
    tried = [program.bounds, *sizes_to_try(chooser, program.bounds)]
    calls = [arguments_for(rng, program, sizes, None if n else np.nan) for n, sizes in enumerate(tried)]
    try:
        with warnings.catch_warnings(action="ignore"):
            static = mlgraph.loads(program.static_text, device="reference")
            outcomes = [expected_of(program, static, each) for each in calls]
            if outcomes[0] is None:
                return "refused at its bounds, even when static"
            for device in devices:
                model = mlgraph.loads(program.text, device=device, **options)
                for number, (sizes, arguments, expected) in enumerate(zip(tried, calls, outcomes)):
                    if expected is not None:
                        actual = outcome_of(model, map(before_a_protected_page, arguments))
                        if number:
                            compare(program, actual, expected, f"on {device} at {sizes}, k={arguments[0]}")
    except Exception as error:
        error.add_note(f"{program.text[program.text.index('graph main') :]}\n{options}")
        raise
    return program.derivative


if __name__ == "__main__":
    first, count, devices = int(sys.argv[1]), int(sys.argv[2]), [*sys.argv[3:], "cpu,emulator"][0].split(",")
    kinds = Counter()
    faulthandler.enable()
    for seed in range(first, first + count):
        print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)
        try:
            kinds[check(seed, devices)] += 1
        except Exception:
            kinds["failed"] += 1
            print(f"===== seed {seed}\n{traceback.format_exc(limit=-4)}", flush=True)
    print("\n".join(f"{number:6} {kind}" for kind, number in sorted(kinds.items())))
    sys.exit(bool(kinds["failed"]))
