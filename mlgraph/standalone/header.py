"""The header, which is all that a caller has to read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mlgraph.core.elements import is_complex, is_half
from mlgraph.core.messages import readable_bytes
from mlgraph.core.signature import RANDOM_POSITION, RANDOM_SEED
from mlgraph.standalone.building import build_command
from mlgraph.standalone.interface import Function, Interface, Matrix, RunTimeSize, Tensor
from mlgraph.standalone.layout import Layout
from mlgraph.standalone.spelling import Names, comment, wrapped
from mlgraph.standalone.weights import Weights

MARK = "Written by 'mlgraph export', which may replace it."

_TENSORS = """Each tensor is a pointer to its elements in row-major order, even a scalar. A graph's function
takes the model, any run-time sizes, the arguments, and then where to put the results. A result may be NULL
if it is not wanted, and may overlap an argument. The function returns 0, or else 1, and then neither the
states nor the results have changed."""
_ON_CPU = """Models share nothing, so each may run on a thread of its own. The calls of one take turns. No
graph's call allocates memory, but it may use 2 MB of its caller's stack. With -DMLG_NO_THREADS the library
starts no thread, and needs only libc and libm."""
_ON_GPU = """A model lives on the card that is current when it is created, which must be current in each
call. A dense tensor may be in the host's memory or the card's, and a call returns when its work is done.
The calls of one model take turns."""
_LAPACK = """LAPACK has memory and threads of its own. The first call sets OpenBLAS to one thread, for the
whole process."""
_SPARSE = """A sparse matrix is three arrays in the host's memory, as compressed rows counted from 0. The
model checks them and keeps a copy. To spare it that, pass NULL for the starts and the columns, and those of
the last call that succeeded serve again; and NULL for the values too if those are the same."""


def header_text(interface: Interface, weights: Weights, layout: Layout) -> str:
    name, functions, macros = interface.name, interface.functions, Names([f"{interface.name}_mlgraph_h"])
    guard, is_on_gpu = f"{name.upper()}_MLGRAPH_H", interface.target.device == "gpu"
    opening = comment(
        f"{MARK} It holds these graphs of {interface.origin}: {', '.join(each.graph for each in functions)}.",
        f"    {build_command(interface, interface.source_name)}",
        _TENSORS,
        _SPARSE * any(each.matrices for each in functions),
        _ON_GPU if is_on_gpu else _ON_CPU,
        _LAPACK * interface.calls_lapack,
    )
    lines = [
        f"{opening}\n#ifndef {guard}\n#define {guard}\n",
        "#include <stdbool.h>\n#include <stddef.h>\n#include <stdint.h>\n",
        '#ifdef __cplusplus\nextern "C" {\n#endif\n',
        *_model_declarations(interface, weights, layout),
        *(line for each in functions for line in _graph_declarations(name, each, macros)),
        "#ifdef __cplusplus\n}\n#endif\n",
        "#endif\n",
    ]
    return "\n".join(lines)


def _model_declarations(interface: Interface, weights: Weights, layout: Layout) -> Iterator[str]:
    name, model = interface.name, f"{interface.name}_model"
    threads = (
        "`threads` counts the caller's own, and 0 means one for each core. Their number changes no result."
    )
    memory = readable_bytes(layout.bytes + layout.log_bytes)
    yield f"typedef struct {model} {model};\n"
    yield comment(
        f"Reads {name}.bin, or what {name}_save wrote, and reserves {memory}. NULL on failure. "
        + ("`threads` is not used." if interface.target.device == "gpu" else threads)
    )
    yield f"{model} *{name}_create(const char *weights_path, int threads);"
    yield f"void {name}_destroy({model} *model);\n"
    yield comment(
        f"Why the model's last failure came about. Given NULL, why this thread's {name}_create failed."
    )
    yield f"const char *{name}_error(const {model} *model);\n"
    remarks = {RANDOM_SEED: "the seed of the random draws", RANDOM_POSITION: "how far they have gone"}
    rows = [
        (x.name, _type_text(x.dtype, x.shape), remarks.get(x.name, _coding(x.dtype))) for x in weights.states
    ]
    yield comment(
        "A state's own memory, to read or write between calls, and its size unless `bytes` is NULL. "
        f"NULL for an unknown name. {'The states are:' if rows else 'These graphs have no state.'}",
        _columns(rows),
    )
    yield f"void *{name}_state({model} *model, const char *name, size_t *bytes);\n"
    yield comment("Writes the present states as a weights file, whole or not at all. 0 on success.")
    yield f"int {name}_save({model} *model, const char *path);\n"


def _graph_declarations(prefix: str, function: Function, macros: Names) -> Iterator[str]:
    def macro(name: str, suffix: str, value: int) -> str:
        return f"#define {macros.fresh(f'{function.symbol}_{name}_{suffix}').upper()} {value}"

    rows = [(each.name, "size", f"from 0 to {each.most}") for each in function.sizes]
    for each in function.arguments:
        rows += _matrix_rows(each) if isinstance(each, Matrix) else [_tensor_row(each)]
    found = {each.name: each.most for each in function.result_sizes if each.name}
    rows += [
        (x.name, "size", f"which the data gives: leave room for {found[x.name]}")
        if x.name in found
        else _tensor_row(x)
        for x in function.results
    ]
    written = [name for name in function.plan.written_states if name != RANDOM_POSITION]
    listed = ", ".join(written[:8]) + f" and {len(written) - 8} more" * (len(written) > 8)
    effects = [f"writes {listed}"] * bool(written)
    effects += ["draws random numbers"] * (RANDOM_POSITION in function.plan.written_states)
    known = ", ".join(f"{name} = {value}" for name, value in function.known)
    summary = f"The graph {function.graph}, which {', and '.join(effects) or 'changes no state'}."
    yield comment(summary + f" It was compiled for {known}." * bool(known), _columns(rows))
    parameters = (type_ + name for type_, name in function.parameters())
    yield wrapped(f"int {function.symbol}(", [f"{prefix}_model *model", *parameters], ");")
    yield from (macro(each.name, "max", each.most) for each in function.sizes)
    for tensor in function.tensors:
        if tensor.shape or is_complex(tensor.dtype):
            count = tensor.room << is_complex(tensor.dtype)
            yield macro(tensor.name, "max_length" if tensor.is_bounded else "length", count)
    yield ""


def _tensor_row(tensor: Tensor) -> tuple[str, str, str]:
    remarks = ["is not read"] if tensor.binding is None else [_coding(tensor.dtype)]
    remarks += ["needs room for its MAX_LENGTH, whatever the sizes"] * bool(tensor.padded_length)
    remarks += [f"the program's {tensor.title}"] * (not tensor.title.isascii())
    return tensor.name, _type_text(tensor.dtype, tensor.shape), "; ".join(filter(None, remarks))


def _matrix_rows(matrix: Matrix) -> list[tuple[str, str, str]]:
    (starts, columns, values), dtype, rows = matrix.names, matrix.type.dtype, matrix.type.shape[0]
    count = f"{'exactly' if matrix.least else 'at most'} {matrix.most}"
    return [
        (starts, f"i64[{rows + 1}]", f"of {matrix.title}, a {matrix.type}. The last is the count: {count}"),
        (columns, "i32[count]", ""),
        (values, f"{dtype}[count]", _coding(dtype)),
    ]


def _type_text(dtype: str, shape: Sequence[int | RunTimeSize]) -> str:
    axes = [each.title if isinstance(each, RunTimeSize) else str(each) for each in shape]
    return dtype + f"[{', '.join(axes)}]" * bool(axes)


def _coding(dtype: str) -> str:
    return "as its bits" if is_half(dtype) else "each real part, then its imaginary one" * is_complex(dtype)


def _columns(rows: Sequence[tuple[str, str, str]]) -> str:
    names, types = (max((len(row[n]) for row in rows), default=0) for n in range(2))
    return "\n".join(
        f"    {name:{names}}  {type_:{types}}  {remark}".rstrip() for name, type_, remark in rows
    )
