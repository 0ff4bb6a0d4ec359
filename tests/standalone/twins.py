"""Makes each call of a model a second time, through an export of it, and hands the caller that one's answer.

So any test or tester judges exports. `pytest --twins BUILD` does it for every test. A build that is exact
must give the device's own bits.
"""

import shutil
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from standalone.emulated import build_for_gpu

import mlgraph
from mlgraph.api.arguments import Arguments
from mlgraph.api.exporting import Wanted, cpu_target, export_for_cpu, export_for_gpu
from mlgraph.api.model import Graph
from mlgraph.cli.output import leaves
from mlgraph.core.elements import NUMPY_TYPES

with mock.patch.object(sys, "path", [*sys.path, str(Path(__file__).parents[2] / "benchmarks")]):
    from c_library import NAME, PLAIN, CModel, build, write

WARNINGS = ("-Wall", "-Wextra", "-Werror")
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1")
GUARD, GUARD_BYTES = 0xA5, 128
MOST_BYTES = 1 << 30


class Build(NamedTuple):
    compiler: str
    vector_width: str
    flags: tuple
    is_exact: bool = False


BUILDS = {
    "native": Build("cc", "native", WARNINGS, is_exact=True),
    "plain": Build("cc", "native", (*WARNINGS, *PLAIN), is_exact=True),
    "portable": Build("cc", "128", (*WARNINGS, *PLAIN, "-std=c11")),
    "clang": Build("clang", "native", (*WARNINGS, *PLAIN)),
    "sanitized": Build("cc", "native", SANITIZERS),  # with libasan in LD_PRELOAD
    "clang-sanitized": Build(
        "clang", "128", ("-fsanitize=undefined", "-fsanitize-trap=undefined", *WARNINGS, *PLAIN)
    ),
}


@contextmanager
def twinned(build_name):
    """Gives a count of the calls that had a twin, by device."""
    usual, counts = Graph.__call__, Counter()

    def call(graph, *args, **kwargs):
        engine = graph._engine
        is_compiled = engine.device.kind != "reference" and not engine.settings.check_nan
        if not is_compiled or engine.group.size > 1 or kwargs.get("keep_on_device"):
            return usual(graph, *args, **kwargs)
        folder = Path(tempfile.mkdtemp())
        outcome = _twinned_call(
            graph, lambda: usual(graph, *args, **kwargs), args, kwargs, BUILDS[build_name], folder
        )
        counts[engine.device.kind] += any(folder.iterdir())
        shutil.rmtree(folder)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    with mock.patch.object(Graph, "__call__", call):
        yield counts


def _twinned_call(graph, usual, args, kwargs, how, folder):
    engine, name = graph._engine, graph._name
    try:
        arguments = Arguments(name, graph._parameters, args, kwargs)
        wanted = [Wanted(name, dict(zip((each.name for each in graph._parameters), args)) | kwargs)]
        if engine.device.kind == "cpu":
            has_lapack = how.is_exact and engine.device.describe().has_lapack
            library = export_for_cpu(engine, NAME, wanted, cpu_target(how.vector_width, has_lapack))
        else:
            library = export_for_gpu(engine, NAME, wanted, engine.device.kind)
    except mlgraph.Error as error:
        refusal = error
    else:
        refusal = None
    if refusal or library._layout.bytes > MOST_BYTES:
        outcome = _outcome_of(usual)
        assert not refusal or isinstance(outcome, Exception) or "cannot export" in refusal.message, refusal
        return outcome
    write(library, folder)
    expected = _outcome_of(usual)
    if isinstance(expected, Exception) and not isinstance(expected, mlgraph.RunError):
        return expected
    twin = CModel(
        library.interface.functions[0], _built(library, engine, how, folder), engine.settings.threads
    )
    try:
        _repeat(twin, engine, arguments, expected, how.is_exact and engine.device.kind == "cpu")
    finally:
        twin.close()
    return expected


def _outcome_of(call):
    try:
        return call()
    except mlgraph.Error as error:
        return error


_BUILT = {}


def _built(library, engine, how, folder):
    """A test's second call has the same source as its first."""
    source = folder / library.interface.source_name
    key, built = (source.read_text(errors="replace"), how), folder / f"{NAME}.so"
    if key not in _BUILT:
        if engine.device.kind == "cpu":
            build(library, folder, how.flags, how.compiler)
        else:
            build_for_gpu(engine.device.kind, source, "-shared", "-o", built)
        _BUILT.clear()
        _BUILT[key] = built.read_bytes()
    built.write_bytes(_BUILT[key])
    return built


def _repeat(twin, engine, arguments, expected, is_exact):
    """Leaves the twin's results in `expected`, and its states in the engine."""
    function, has_failed = twin.function, isinstance(expected, Exception)
    arrays = [] if has_failed else [x for _, x in leaves(expected) if isinstance(x, np.ndarray)]
    sizes = [each.room * NUMPY_TYPES[each.dtype].itemsize for each in function.results]
    sizes[: len(arrays)] = [each.nbytes for each in arrays]
    rooms = [np.full(size + GUARD_BYTES, GUARD, np.uint8) for size in sizes]
    before = {name: twin.state(name) for name in function.plan.written_states}
    status = twin.call(given := _Separate(arguments), rooms)()
    del given
    assert bool(status) == has_failed, twin.error or expected
    if has_failed:
        is_placed = twin.error.startswith(f"{expected.place}: error: " * bool(expected.place))
        assert is_placed and twin.error[-1:] and expected.message[:6] in twin.error, (twin.error, expected)
        assert all((each == GUARD).all() for each in rooms), "a failed call wrote a result"
        assert before == {name: twin.state(name) for name in before}, "a failed call changed a state"
        return
    assert all((each[-GUARD_BYTES:] == GUARD).all() for each in rooms), "it wrote past a result"
    found = {x.name: int(room[:8].view(np.int64)[0]) for x, room in zip(function.results, rooms)}
    for tensor, array, room in zip(function.results, arrays, rooms):
        assert all(found.get(getattr(axis, "name", ""), n) == n for axis, n in zip(tensor.shape, array.shape))
        _take(array, room[: array.nbytes].tobytes(), is_exact)
    for name in before:
        stored = engine.store.states[name]
        _take(stored.on_host(), twin.state(name), is_exact)
        stored.current = {"cpu"}


def _take(array, data, is_exact):
    own = np.frombuffer(data, array.dtype).reshape(array.shape)
    if is_exact and own.tobytes() != array.tobytes():  # a NaN's sign depends on the order of operands
        same = ((own == array) & (np.signbit(own.real) == np.signbit(array.real))) | (
            (own != own) & (array != array)
        )
        assert same.all(), f"the export gives other bits:\n{own}\n{array}"
    array[...] = own


class _Separate:
    """Arguments that each have an allocation of their own, so that a sanitizer sees a read past one."""

    def __init__(self, arguments):
        self._arguments, self._kept = arguments, []

    def arrays(self, names):
        arrays = {name: np.array(each) for name, each in self._arguments.arrays(names).items()}
        self._kept.append(arrays)
        return arrays
