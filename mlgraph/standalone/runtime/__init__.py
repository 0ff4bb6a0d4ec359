"""The C that an export adds to the `cpu` device's runtime. tables.py writes what it reads.

start.h, vector_loops.h  stand before the kernels
library.h                the tables that describe an export, and a model
stream.cuh               takes the place of the pool of threads on a GPU
on_cpu.c, on_gpu.cuh     a model's memory and workers
weights.c, sparse.c      read and write the weights, and take in a sparse argument
model.c                  what the header declares
linked_lapack.c          names a LAPACK that is linked, for exec/cpu/lapack.c
"""

import os

from mlgraph.exec.cpu import runtime


def own_text(name: str) -> str:
    return runtime.text_of(name, os.path.dirname(__file__))


def runtime_parts(device: str) -> list[str]:
    """In the order that they stand in one translation unit."""
    stream = [own_text("stream.cuh")] if device == "gpu" else []
    pool = ["pool.c"] if device == "cpu" else []
    machine = "on_cpu.c" if device == "cpu" else "on_gpu.cuh"
    return [
        "#define MLG_API static\n",
        *map(runtime.text_of, ("platform.h", "platform.c")),
        *stream,
        *map(runtime.text_of, ("runtime.h", *pool, "undo.c", "interpreter.c")),
        *map(own_text, ("library.h", machine, "weights.c", "sparse.c", "model.c")),
    ]
