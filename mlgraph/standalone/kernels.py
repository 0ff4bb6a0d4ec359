"""The plans' kernels in one file: each static, under a name that tells its graph from the others."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mlgraph.core.plan import Kernel, Launch, LibraryCall, Plan, walk
from mlgraph.core.symbols import LINK_PRAGMA
from mlgraph.exec.cpu import lapack
from mlgraph.exec.cpu.words import Launchable
from mlgraph.standalone.runtime import own_text
from mlgraph.standalone.spelling import wrapped

OWN_LINES = "#line OWN"  # stands for the directive that ends a `#line` of a kernel's own


def preludes_of(plans: Sequence[Plan], device: str) -> Iterable[str]:
    return dict.fromkeys(
        x for plan in plans for x in (plan.cuda_prelude if device == "gpu" else plan.c_prelude)
    )


def kernel_definitions(plans: Sequence[Plan], device: str, are_custom: bool) -> Iterator[str]:
    """They come before the runtime, so that a custom body meets none of its names."""
    for graph, plan in enumerate(plans):
        in_c = dict(zip((each.name for each in plan.compiled_for_cpu), plan.c_kernels))
        texts = plan.cuda_kernels if device == "gpu" else in_c
        for kernel in plan.kernels:
            if kernel.name in texts and bool(kernel.custom_name) == are_custom:
                yield _made_static(texts[kernel.name], kernel.name, _symbol(graph, kernel.name))


def launch_definitions(plans: Sequence[Plan], device: str) -> Iterator[str]:
    """What a launch points to where that is not a kernel itself. It needs the runtime's types."""
    if device == "gpu":
        for graph, plan in enumerate(plans):
            steps = (step for each in plan.functions for step in walk(each.steps))
            for kernel, step in {x.kernel: x for x in steps if isinstance(x, Launch)}.items():
                yield _gpu_launch(graph, plan.kernels[kernel], step)
        return
    calls = {
        _symbol(graph, each.name): each.library_call
        for graph, plan in enumerate(plans)
        for each in plan.kernels
        if each.library_call
    }
    if calls:
        routines = dict.fromkeys(name for call in calls.values() for name in lapack.routines_for(call))
        yield own_text("linked_lapack.c")
        yield Path(lapack.__file__).with_suffix(".c").read_text(encoding="utf-8")
        yield wrapped("void ", (f"MLG_LAPACK({name}_)(void)" for name in routines), ";\n")
        yield from (_lapack_kernel(*each) for each in calls.items())


def launchable(graph: int, kernel: Kernel) -> Launchable:
    symbol = _symbol(graph, kernel.name)
    if kernel.device == "gpu":
        return Launchable(f"(i64)&{symbol}_launch", int(all(kernel.grid)))
    if kernel.library_call:
        return Launchable(f"(i64){symbol}", 1, (0,))  # which takes the `MlgFixed` first
    return Launchable(f"(i64){symbol}", kernel.grid[0])


def _symbol(graph: int, kernel: str) -> str:
    return f"mlg_graph{graph}_{kernel}"


def _made_static(text: str, name: str, symbol: str) -> str:
    """A kernel's name is in its first line, and in C in its last. Macros of its own end with it."""
    first, *body, last = text.rstrip("\n").split("\n")
    first, last = (re.sub(rf"\b{name}(?=(_task)?\()", symbol, each) for each in (first, last))
    lines = [first.replace('extern "C"', "static"), *(x for x in body if not x.startswith(LINK_PRAGMA))]
    lines.append(f"static {last}" if last.startswith("void") else last)
    lines += (f"#undef {macro}" for macro in re.findall(r"^\s*#\s*define\s+(\w+)", text, re.MULTILINE))
    return "\n".join([*lines, *[OWN_LINES] * ("\n#line" in text), ""])


def _gpu_launch(graph: int, kernel: Kernel, step: Launch) -> str:
    symbol, has_checks = _symbol(graph, kernel.name), any(each.space == "failure" for each in step.buffers)
    sizes = (wrapped("{", each, "}") for each in (kernel.grid, kernel.block))
    fields = (
        f"(const void *){symbol}",
        *sizes,
        len(step.buffers),
        int(has_checks),
        int(bool(kernel.custom_name)),
    )
    return wrapped(f"static MlgKernel {symbol}_launch = {{", fields, "};")


def _lapack_kernel(symbol: str, call: LibraryCall) -> str:
    part_bytes = call.arguments["part_bytes"]
    routines = (f"(void *)MLG_LAPACK({name}_)" for name in lapack.routines_for(call))
    sizes = (call.arguments.get(name, 0) for name in lapack.ARGUMENTS)
    fields = (
        *routines,
        f"MLG_LAPACK_HOST({'float' if part_bytes == 4 else 'double'}, {call.arguments['parts']})",
    )
    lines = [
        f"static void {symbol}(void **buffers, i64 task) {{",
        wrapped("    Call call = {", (*fields, *sizes), "};", " " * 8),
        "    buffers[0] = &call;",
        f"    mlg_{call.function}(buffers, task);",
        "}\n",
    ]
    return "\n".join(lines)
