"""The one file of C or CUDA: the kernels, the runtime, and the tables that join them."""

from __future__ import annotations

from mlgraph.standalone.building import compiler_settings
from mlgraph.standalone.header import MARK
from mlgraph.standalone.interface import Interface
from mlgraph.standalone.kernels import OWN_LINES, kernel_definitions, launch_definitions, preludes_of
from mlgraph.standalone.layout import Layout
from mlgraph.standalone.runtime import own_text, runtime_parts
from mlgraph.standalone.spelling import comment, string
from mlgraph.standalone.tables import library_tables, table_sizes
from mlgraph.standalone.weights import Weights


def source_text(interface: Interface, weights: Weights, layout: Layout) -> str:
    device, plans = interface.target.device, [each.plan for each in interface.functions]
    parts = [
        comment(f"{MARK} {interface.name}.h says how to build and call it.") + "\n",
        own_text("start.h"),
        f'#include "{interface.name}.h"\n',
        *([*compiler_settings(interface.target), own_text("vector_loops.h")] if device == "cpu" else ()),
        _heading("The kernels"),
        *preludes_of(plans, device),
        *kernel_definitions(plans, device, are_custom=False),
        *["MLG_END_OF_VECTOR_LOOPS\n"] * (device == "cpu"),
        *kernel_definitions(plans, device, are_custom=True),
        "#pragma GCC diagnostic pop",
        _heading("The runtime"),
        *table_sizes(interface),
        *runtime_parts(device),
        _heading("This export"),
        *launch_definitions(plans, device),
        *library_tables(interface, weights, layout),
    ]
    lines = "\n".join(parts).split("\n")
    file = string(interface.source_name)
    return "\n".join(
        f"#line {n + 1} {file}" if line == OWN_LINES else line for n, line in enumerate(lines, 1)
    )


def _heading(title: str) -> str:
    return f"\n/* ======== {title} ======== */\n"
