"""How an export is built: the command, and the pragmas that stand for the `cpu` device's flags."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from mlgraph.core.target import Target
from mlgraph.exec.cpu.native import GCC_FLAGS, KERNEL_FLAGS
from mlgraph.exec.diagnostics import linked_libraries, user_lines
from mlgraph.standalone.interface import Interface
from mlgraph.standalone.spelling import string, wrapped

# For each width past the portable one: the level of x86-64 that has it, and a macro that says so.
_WIDE_VECTORS = ((32, "x86-64-v3", "__AVX2__"), (64, "x86-64-v4", "__AVX512F__"))
_NOT_FOR_PRAGMAS = ("-fopenmp-simd", "-fno-asynchronous-unwind-tables")


def build_command(interface: Interface, source: str) -> str:
    target, plans = interface.target, [each.plan for each in interface.functions]
    caller = "caller.c" if interface.name == "main" else "main.c"
    if target.device == "gpu":
        return shlex.join(
            ["nvcc", "-O2", "--fmad=false", f"-arch=sm_{target.gpu_architecture}", caller, source]
        )
    flags = [f"-march={level}" for width, level, _ in _WIDE_VECTORS if width == target.vector_bytes]
    if any(kernel.custom_name for plan in plans for kernel in plan.kernels):
        flags.append("-fwrapv")  # which clang has no pragma for, and a custom body may rely on
    own = dict.fromkeys(name for plan in plans for name in linked_libraries(user_lines(plan.c)))
    libraries = [name if "/" in name else f"-l{name}" for name in own if name != "m"]
    if interface.calls_lapack:
        libraries.append("-lopenblas")
    return shlex.join(
        [
            "cc",
            "-O2",
            *flags,
            "-fopenmp-simd",
            "-DMLG_OPENMP_SIMD",
            caller,
            source,
            *libraries,
            "-lm",
            "-pthread",
        ]
    )


def compiler_settings(target: Target) -> Iterator[str]:
    """Lines of C, to stand before the kernels."""
    flags = [x for x in (*KERNEL_FLAGS, *GCC_FLAGS) if x.startswith("-f") and x not in _NOT_FOR_PRAGMAS]
    options = ["O2", *(each.removeprefix("-f") for each in flags)]
    yield "#ifdef __clang__"
    yield "#pragma clang fp contract(off)"
    yield "#else"
    yield wrapped("#pragma GCC optimize(", map(string, options), ")").replace("\n", " \\\n")
    yield "#endif"
    for width, level, macro in _WIDE_VECTORS:
        if width == target.vector_bytes:
            advice = f"This was exported for vectors of {8 * width} bits, and is slow without -march={level}"
            yield f"#ifndef {macro}"
            yield f"#pragma message {string(advice)}"
            yield "#elif !defined(__clang__)"
            yield f'#pragma GCC target("prefer-vector-width={8 * width}")'
            yield "#endif"
