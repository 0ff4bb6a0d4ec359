"""What cannot be exported."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import groupby

from mlgraph.core.errors import CompileError, InputError
from mlgraph.core.plan import Call, Copy, Launch, Plan, walk
from mlgraph.core.target import Target
from mlgraph.exec.diagnostics import linked_libraries, titles_of, user_lines
from mlgraph.standalone.interface import Compiled
from mlgraph.standalone.runtime import runtime_parts

OWN_NAMES = ("model", "create", "destroy", "error", "state", "save")
# Those whose `create`, `destroy` or `error` the C library or CUDA has, and our own.
_TAKEN_PREFIXES = r"(?i:mlg)(_.*)?|timer|pthread(_.*)?|thrd|tss|mtx|cnd|sem|aio|epoll|memfd|program"
_STATIC_VARIABLE = r"\b((?<!const )static(?! +(inline|const|constexpr|__shared__)\b)|__managed__)\b"
_DECLARATION = r"\b(?!return\b|else\b)\w+[ *]+(\w+) *\([\w *,]*\) *;"


def require_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        hint = "use a letter, and then letters, digits and underscores"
        raise InputError(f"'{name}' cannot start the names of a library in C", hint=hint)
    if re.fullmatch(_TAKEN_PREFIXES, name):
        raise InputError(f"names that start with {name}_ are taken in C", hint="choose another with --name")


def require_exportable(name: str, graphs: Sequence[Compiled], target: Target) -> None:
    require_name(name)
    code = re.sub(r"/\*.*?\*/", "", "".join(runtime_parts(target.device)), flags=re.DOTALL)
    taken = {*re.findall(r"\w+", code), *(f"{name}_{each}" for each in OWN_NAMES)}
    for graph, plan in ((each.graph, each.plan) for each in graphs):
        if f"{name}_{graph}" in taken:
            hint = "give the graph another name" + ", or the library with --name" * (graph not in OWN_NAMES)
            message = f"cannot export the graph {graph}: the library has its own {name}_{graph}"
            raise InputError(message, hint=hint)
        _require_no_static_variables(plan, target.device)
        if target.device == "gpu":
            _require_all_on_gpu(graph, plan)
    _require_one_meaning_for_each_function([each.plan for each in graphs])


def _require_one_meaning_for_each_function(plans: Sequence[Plan]) -> None:
    """The `cpu` device loads each kernel with its own libraries. A linker takes the first that has a name."""
    owners: dict[str, tuple[str, set[str]]] = {}
    for plan in plans:
        for kernel, grouped in groupby(user_lines(plan.c, titles_of(plan.kernels)), lambda x: x.kernel):
            lines = list(grouped)
            libraries = set(linked_libraries(lines))
            for _, place, text in lines if libraries else ():
                for function in re.findall(_DECLARATION, text):
                    other, its_libraries = owners.setdefault(function, (kernel, libraries))
                    if libraries.isdisjoint(its_libraries):
                        raise CompileError(
                            f"cannot export the kernels {other} and {kernel} together: "
                            f"each takes '{function}' from a library of its own",
                            place,
                            hint="rename one of the two functions",
                        )


def _require_no_static_variables(plan: Plan, device: str) -> None:
    custom = {each.custom_name for each in plan.kernels}
    for kernel, place, text in user_lines(plan.cuda if device == "gpu" else plan.c, titles_of(plan.kernels)):
        code = re.sub(r'"(\\.|[^"\\])*"|/\*.*?(\*/|$)|//.*', "", text)
        if kernel in custom and re.search(_STATIC_VARIABLE, code):
            message = f"cannot export the kernel {kernel}: all models would share its static variable"
            raise CompileError(message, place, hint="keep the value in a state, or declare it 'static const'")


def _require_all_on_gpu(graph: str, plan: Plan) -> None:
    """nvcc cannot compile the CPU's kernels. They are looked for first, since a transfer only serves one."""
    steps = [step for each in plan.functions for step in walk(each.steps)]
    for step in sorted(steps, key=lambda each: not isinstance(each, Launch)):
        buffers = (
            step[:2] if isinstance(step, Copy) else step.buffers if isinstance(step, Launch | Call) else ()
        )
        kernel = plan.kernels[step.kernel] if isinstance(step, Launch) else None
        if any(each.device == "cpu" for each in buffers) or (kernel and kernel.device == "cpu"):
            what = f"the kernel {kernel.custom_name}" if kernel and kernel.custom_name else "this"
            raise CompileError(
                f"cannot export {graph} for a GPU: {what} runs on the CPU",
                step.origins[0].place if step.origins else None,
                hint="remove the 'on cpu', give the kernel a cuda body, or export for the CPU",
            )
