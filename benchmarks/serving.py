"""MiniLM serves 37 requests of different shapes, compiled once with bounds, in a race with ONNX Runtime.

    python benchmarks/serving.py [--rounds N] [--threads N] [--sentences N] [--tokens N] [--model FILE]

Each side runs in a fresh process, and the sides take turns. A cold run starts from an empty cache, and a warm
one from the cache that the cold run left. Both count the import, the loading and one pass over the requests.
A second pass in the warm process gives the steady rate.

Needs onnxruntime, and huggingface_hub unless --model names the file.
"""

import argparse
import compileall
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

REQUESTS = 37
TOLERANCE = 1e-4
SIDES = ("mlgraph", "ONNX Runtime")


def requests(most_sentences, most_tokens):
    """Mostly a few short sentences. Each request is padded to its longest one, as by a tokeniser."""
    random, by_shape = np.random.default_rng(0), {}
    while len(by_shape) < REQUESTS:
        sentences = min(random.geometric(0.25), most_sentences)
        longest = int(np.clip(random.lognormal(np.log(32), 0.9), 4, most_tokens))
        lengths = np.r_[longest, random.integers(max(longest // 3, 3), longest + 1, sentences - 1)]
        mask = (np.arange(longest) < lengths[:, None]).astype(np.int64)
        tokens = random.integers(1000, 30000, mask.shape) * mask
        by_shape[mask.shape] = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}
    return list(by_shape.values())


def mlgraph_server(arguments):
    import mlgraph

    bounds = {"batch_size": arguments.sentences, "sequence_length": arguments.tokens}
    model = mlgraph.load(arguments.model, device="cpu", threads=arguments.threads, bounds=bounds)
    return lambda request: model.main(**request)


def onnx_runtime_server(arguments):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    session = onnxruntime.InferenceSession(arguments.model, options, providers=["CPUExecutionProvider"])
    return lambda request: session.run(None, request)[0]


def serve(arguments):
    """One side's process. It saves its results, and prints its seconds."""
    traffic = requests(arguments.sentences, arguments.tokens)
    start = time.perf_counter()
    server = (mlgraph_server if arguments.side == "mlgraph" else onnx_runtime_server)(arguments)
    results = list(map(server, traffic))
    first = time.perf_counter()
    for request in traffic:
        server(request)
    print(json.dumps({"whole": first - start, "again": time.perf_counter() - first}))
    np.savez(arguments.results, *results)


def run(side, model, folder):
    results = Path(folder, "results.npz")
    command = [
        sys.executable,
        __file__,
        *sys.argv[1:],
        "--model",
        model,
        "--side",
        side,
        "--results",
        results,
    ]
    environment = {**os.environ, "MLGRAPH_CACHE_DIR": str(Path(folder, "cache"))}
    seconds = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    with np.load(results) as saved:
        return seconds, list(saved.values())


def one_round(model):
    """The seconds of both sides in each race, and the largest difference between their results."""
    races, differences = {}, []
    with tempfile.TemporaryDirectory() as folder:
        for start in ("cold", "warm"):
            seconds, (ours, theirs) = zip(*(run(side, model, folder) for side in SIDES))
            races[f"{start}, with loading"] = [each["whole"] for each in seconds]
            differences += [
                np.abs(a - b).max() if a.shape == b.shape else np.inf for a, b in zip(ours, theirs)
            ]
    races["warm, second pass"] = [each["again"] for each in seconds]
    return races, np.max(differences)


def race(arguments):
    if not (model := arguments.model):
        from huggingface_hub import hf_hub_download

        model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    # As pip does for the peer. In a checkout with no bytecode, every start would compile its Python.
    compileall.compile_dir(Path(importlib.util.find_spec("mlgraph").origin).parent, quiet=1)
    shapes = np.array([each["input_ids"].shape for each in requests(arguments.sentences, arguments.tokens)])
    (fewest, shortest), (most, longest) = shapes.min(0), shapes.max(0)
    print(
        f"{REQUESTS} requests of {fewest} to {most} sentences and {shortest} to {longest} tokens, "
        f"{shapes.prod(1).sum()} tokens in all; bounds {arguments.sentences} x {arguments.tokens}; "
        f"{arguments.threads} threads"
    )
    rounds, differences = zip(*(one_round(model) for _ in range(arguments.rounds)))
    for name in rounds[0]:
        pairs = [each[name] for each in rounds]
        own, other = map(statistics.median, zip(*pairs))
        ratios = sorted(b / a for a, b in pairs)
        print(
            f"{name}: mlgraph {own:.2f} s, ONNX Runtime {other:.2f} s; "
            f"{statistics.median(ratios):.2f} of its speed ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )
    print(f"largest difference {np.max(differences):.1e}")
    if not np.max(differences) <= TOLERANCE:
        sys.exit(f"a result differs by more than {TOLERANCE}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--sentences", type=int, default=16, help="the bound of batch_size")
    parser.add_argument("--tokens", type=int, default=512, help="the bound of sequence_length")
    parser.add_argument("--model", help="a copy of the model's onnx/model.onnx")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    parser.add_argument("--results", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.sentences < 4 or arguments.tokens < 16:
        parser.error(f"{REQUESTS} different shapes need bounds of at least 4 sentences and 16 tokens")
    (serve if arguments.side else race)(arguments)


if __name__ == "__main__":
    main()
