#!/usr/bin/env python3
"""Each example and benchmark, exported for this processor, against the `cpu` device.

python exported.py [NAME ...] [--seconds 4] [--padded-results] [--vector-width native] [--plain]

Results and states must have the same bits after each of two calls. Then the two take turns in one process,
and the figure is the median over the rounds of the device's time over the library's. Programs whose inputs or
text come from a peer's race need the `bench` extra, and the published models the `models` extra.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import sizes
from c_library import NAME, PLAIN, CModel, build, write
from models import WORKLOADS

import mlgraph
from mlgraph.api.arguments import Arguments
from mlgraph.api.exporting import Wanted, cpu_target, export_for_cpu
from mlgraph.api.model import Model, engine_of
from mlgraph.cli.output import leaves

HERE = Path(__file__).parent
EXAMPLES = {
    "custom_kernel": "train",
    "gaussian_process": "main",
    "gpt": "train",
    "graph_convolution": "train",
    "hierarchical_counts": "main",
    "ode": "train",
    "poker": "step",
    "policy": "train",
    "ppo": "train",
    "regression": "main",
    "resnet": "train",
    "onnx/pendulum": "train",
}
ROUND_SECONDS = 0.05

Case = tuple[Model, str, list[Any]]  # a model, a graph and its arguments


def from_file(path: Path, graph: str, *arguments: Any, **options: Any) -> Case:
    return mlgraph.load(path, "cpu", **options), graph, list(arguments)


def workload(name: str) -> Case:
    inputs, state = WORKLOADS[name].data(np.random.default_rng(0))
    model = mlgraph.load(HERE / f"{name}.mlg", "cpu")
    for key in (key for key in state if "." not in key):
        model.state[key] = state[key]
    return model, "step", [mlgraph.to_device(each, "cpu") for each in inputs.values()]


def layer(shapes: list[tuple[int, ...]], text: str) -> Case:
    rng, parameters = np.random.default_rng(0), "q, k, v" if len(shapes) == 3 else "x, w"
    text = f"graph main({parameters}) {{ y = {text}; return grad(0.5 * sum(y * y), [{parameters}]) }}"
    return mlgraph.loads(text, "cpu"), "main", [rng.standard_normal(shape, "f") for shape in shapes]


def from_jax(program: Callable[..., Any], folder: Path) -> Case:
    import jax

    function, arguments = program(np.random.default_rng(0))
    path = folder / f"{program.__name__}.mlir"
    path.write_text(jax.jit(function, keep_unused=True).lower(*arguments).as_text())
    flat = jax.tree.leaves(arguments)
    flat = [jax.random.key_data(x) if "key" in str(getattr(x, "dtype", "")) else x for x in flat]
    return from_file(path, "main", *map(np.asarray, flat))


def own_cases() -> Iterator[tuple[str, Callable[[], Case]]]:
    rng = np.random.default_rng(0)
    for name, graph in EXAMPLES.items():
        yield f"examples/{name}", partial(from_file, HERE.parent / "examples" / f"{name}.mlg", graph)
    yield "examples/gpt:sample", partial(from_file, HERE.parent / "examples/gpt.mlg", "sample")
    observations = rng.standard_normal((128, 3), "f")
    yield (
        "examples/onnx/policy",
        partial(from_file, HERE.parent / "examples/onnx/policy.onnx", "main", observations),
    )
    yield from ((name, partial(workload, name)) for name in WORKLOADS)
    batch = rng.standard_normal((8, 3, 224, 224), "f"), rng.integers(0, 10, 8)
    yield "resnet", partial(from_file, HERE / "resnet.mlg", "step", *batch)
    for (name, case), size in product(sizes.CASES.items(), (sizes.BOUND, sizes.BOUND // 8)):
        path, arguments = HERE / f"{case.program}.mlg", sizes.arguments_of(case, size)
        yield (
            f"sizes/{name}:{size}",
            partial(from_file, path, "step", *arguments, bounds={case.size: sizes.BOUND}),
        )


def peers_cases(folder: Path) -> Iterator[tuple[str, Callable[[], Case]]]:
    sys.path[:0] = [str(HERE / "loops"), str(HERE / "from_jax")]
    import derivatives
    import networks
    import programs
    import race
    import science

    loops = HERE / "loops"
    for name, (file, arguments) in race.programs().items():
        yield f"loops/{name}", partial(from_file, loops / f"{file}.mlg", name, *arguments)
    for function, arguments in derivatives.races().items():
        name = function.__name__
        yield f"loops/{name}", partial(from_file, loops / "derivatives.mlg", name, *arguments)
    for name, (graph, _, _, arguments) in science.races().items():
        yield f"loops/{name}", partial(from_file, loops / "science.mlg", graph, *arguments)
    yield from ((f"loops/{name}", partial(layer, *each[:2])) for name, each in networks.LAYERS.items())
    yield from ((f"from_jax/{each.__name__}", partial(from_jax, each, folder)) for each in programs.PROGRAMS)


def published_cases() -> Iterator[tuple[str, Callable[[], Case]]]:
    sys.path.append(str(HERE.parent / "examples/language_models"))
    import gpt2
    import llama
    import pretrained
    from huggingface_hub import hf_hub_download

    def language_model(module: Any, graph: str, *arguments: Any) -> Case:
        return module.load(pretrained.folder_of(module.MODEL), device="cpu"), graph, list(arguments)

    def minilm() -> Case:
        path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        bounds = {"batch_size": 16, "sequence_length": 512}
        return from_file(path, "main", tokens, np.ones_like(tokens), np.zeros_like(tokens), bounds=bounds)

    tokens = np.random.default_rng(0).integers(1000, 30000, (4, 65))
    yield "published/gpt2:train", partial(language_model, gpt2, "train", tokens, 1e-4)
    yield "published/gpt2:step", partial(language_model, gpt2, "step", 464, 100, 0.8, 40)
    yield "published/llama:step", partial(language_model, llama, "step", 464, 100)
    yield "published/minilm", minilm


def seconds(call: Callable[[], Any]) -> float:
    call()  # by whose end the other's threads are asleep
    calls, start = 0, time.perf_counter()
    while (spent := time.perf_counter() - start) < ROUND_SECONDS:
        call()
        calls += 1
    return spent / calls


def race(case: Case, folder: Path, options: argparse.Namespace) -> tuple[bool, float, float]:
    """Whether the bits agree, the device's time, and its ratio to the library's."""
    model, graph, values = case
    engine = engine_of(model)
    parameters = engine.source.outline.graphs[graph]
    named = {each.name: value for each, value in zip(parameters, values)}
    target = cpu_target(options.vector_width, lapack=bool(engine.device.describe().has_lapack))
    wanted = Wanted(graph, named, pads_results=options.padded_results)
    library = export_for_cpu(engine, NAME, [wanted], target)
    write(library, folder)
    built = build(library, folder, PLAIN if options.plain else ())
    exported = CModel(library.interface.functions[0], built, engine.settings.threads)
    arguments, results = Arguments(graph, parameters, values, {}), exported.room_for_results()
    on_device, agree = partial(getattr(model, graph), *values), True
    for is_repeat in (False, True):
        in_c = exported.call(arguments, results, repeats_matrices=is_repeat)
        assert not in_c(), exported.error
        expected = [each for _, each in leaves(on_device())]
        agree &= all(own[: x.size].tobytes() == x.tobytes() for own, x in zip(results, expected, strict=True))
        written = exported.function.plan.written_states
        agree &= all(exported.state(x) == engine.store.states[x].on_host().tobytes() for x in written)
    rounds, deadline = [], time.perf_counter() + options.seconds
    while time.perf_counter() < deadline or len(rounds) < 5:
        rounds.append((seconds(on_device), seconds(in_c)))
    exported.close()
    return agree, statistics.median(x for x, _ in rounds), statistics.median(x / y for x, y in rounds)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="or the start of one, such as examples/")
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--padded-results", action="store_true")
    parser.add_argument("--vector-width", default="native")
    parser.add_argument("--plain", action="store_true", help="build without -fopenmp-simd")
    options = parser.parse_args()
    wanted = tuple(options.names) or ("",)
    with tempfile.TemporaryDirectory() as scratch:
        cases = dict(own_cases())
        if not options.names or any(each.startswith(("loops", "from_jax")) for each in wanted):
            cases |= peers_cases(Path(scratch))
        if not options.names or any(each.startswith("published") for each in wanted):
            cases |= published_cases()
        print("| program | same bits | ms | speed |\n|---|---|--:|--:|")
        for name in (name for name in cases if name.startswith(wanted)):
            agree, own, ratio = race(cases[name](), Path(tempfile.mkdtemp(dir=scratch)), options)
            print(f"| `{name}` | {'yes' if agree else 'NO'} | {1e3 * own:.3g} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
