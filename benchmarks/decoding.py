"""Races the decoding of a Llama-style model on the CPU, in f32 and bf16, against the memory's bandwidth.

    python benchmarks/decoding.py [--model NAME_OR_FOLDER] [--floats f32 bf16] [--rounds 5] [--alone]

Each contender decodes the same number of tokens after the same prompt, and they take turns, so each ratio is
of one round. `transformers` joins in if it is installed. A step reads every weight once, apart from an
embedding that is not also the head. The bandwidth is that of the same number of threads over a buffer of
as many bytes, in a loop of C that only adds. A core reads faster from several places at once, so that loop
runs with 1 to 16 streams, with and without prefetching, and the fastest counts.
"""

import argparse
import ctypes
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import numpy as np

from mlgraph.exec.host import default_threads
from mlgraph.exec.memory import aligned_empty

sys.path.insert(0, str(Path(__file__).parents[1] / "examples/language_models"))
import llama
import pretrained

PROMPT = list(range(1000, 1032))
SPEED_UP_TARGET, BANDWIDTH_TARGET = 1.6, 0.75
WAYS = (1, 96), (4, 32), (8, 16), (8, 0), (16, 0)  # streams, and the cache lines that each asks for ahead
READER = """
typedef unsigned line __attribute__((vector_size(64)));

void read_all(line *lines, long count, int streams, int ahead) {
    line total = {0};
    for (long at = 0, length = count / streams; at < length; at++)
        for (int stream = 0; stream < streams; stream++) {
            if (ahead) __builtin_prefetch(lines + stream * length + at + ahead);
            total += lines[stream * length + at];
        }
    lines[0] = total;
}"""


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


class Ours:
    def __init__(self, folder, float_type, options):
        self.model = llama.load(folder, float_type, options.context, device="cpu", threads=options.threads)
        state = self.model.state
        unread = "model.embed_tokens.weight" if "lm_head.weight" in state else None
        self.bytes = sum(state[name].nbytes for name in state if name.endswith(".weight") and name != unread)

    def start(self, count):
        return pretrained.generate(self.model, PROMPT, count)


class Transformers:
    def __init__(self, folder, float_type, options):
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(options.threads)
        dtype = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}[float_type]
        self.torch = torch
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, use_kernels=False)

    def start(self, count):
        from transformers import DynamicCache

        tokens, cache = self.torch.tensor([PROMPT]), DynamicCache()
        for _ in range(count):
            with self.torch.inference_mode():
                tokens = self.model(tokens, None, None, cache).logits[:, -1:].argmax(-1)
            yield int(tokens)


def tokens_a_second(contender, count):
    tokens = contender.start(count + 1)
    next(tokens)  # which reads the prompt
    return count / seconds(lambda: list(tokens))


class Bandwidth:
    def __init__(self, size, threads):
        self.parts = aligned_empty("u8", (threads, size // threads // 64, 64))
        self.parts[...], self.pool = 1, ThreadPoolExecutor(threads)
        with tempfile.TemporaryDirectory() as folder:
            compiler = [*shlex.split(os.environ.get("CC", "cc")), "-O3", "-march=native", "-shared", "-fPIC"]
            subprocess.run(
                [*compiler, "-xc", "-", "-o", f"{folder}/read.so"], input=READER, text=True, check=True
            )
            self.read = ctypes.CDLL(f"{folder}/read.so").read_all

    def read_all(self, way):
        list(self.pool.map(lambda part: self.read(part.ctypes, ctypes.c_long(len(part)), *way), self.parts))

    def bytes_a_second(self):
        times = (median(seconds(partial(self.read_all, way)) for _ in range(3)) for way in WAYS)
        return self.parts.size / min(times)


def spread(values, form):
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def race(options):
    folder, kinds = pretrained.folder_of(options.model), {"mlgraph": Ours}
    if find_spec("transformers") and not options.alone:
        kinds["transformers"] = Transformers
    contenders = {
        (name, each): kind(folder, each, options) for name, kind in kinds.items() for each in options.floats
    }
    memories = {
        each: Bandwidth(contenders["mlgraph", each].bytes, options.threads) for each in options.floats
    }
    speeds, bandwidths = {key: [] for key in contenders}, {each: [] for each in memories}
    for contender in contenders.values():
        tokens_a_second(contender, 1)
    for _ in range(options.rounds):
        for (name, float_type), contender in contenders.items():
            time.sleep(0.05)  # let the last one's threads stop spinning
            if name == "mlgraph":
                bandwidths[float_type].append(memories[float_type].bytes_a_second())
            speeds[name, float_type].append(tokens_a_second(contender, options.tokens))

    print(f"{options.model}, {options.threads} threads, a cache of {options.context} tokens")
    for (name, float_type), values in speeds.items():
        print(f"{name} in {float_type}: {spread(values, '.1f')} tokens a second")
    for float_type, values in bandwidths.items():
        size = contenders["mlgraph", float_type].bytes
        shares = np.multiply(speeds["mlgraph", float_type], size) / values
        print(
            f"{float_type}: {size / 1e6:.0f} MB of weights, read at {spread(shares, '.0%')} "
            f"of {median(values) / 1e9:.1f} GB/s; the target is {BANDWIDTH_TARGET:.0%}"
        )
    if {"f32", "bf16"} <= set(options.floats):
        ratios = np.divide(speeds["mlgraph", "bf16"], speeds["mlgraph", "f32"])
        print(f"bf16 is {spread(ratios, '.2f')} times as fast as f32; the target is {SPEED_UP_TARGET}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=llama.MODEL)
    parser.add_argument("--floats", nargs="+", default=["f32", "bf16"], choices=["f32", "bf16", "f16"])
    parser.add_argument("--tokens", type=int, default=16, help="in each turn")
    parser.add_argument("--context", type=int, default=256, help="the tokens that our cache holds")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--alone", action="store_true", help="leave transformers out")
    race(parser.parse_args())


if __name__ == "__main__":
    main()
