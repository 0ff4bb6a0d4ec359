"""The CUDA source: a prelude, and for each kernel a `__global__` function that takes only pointers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from math import prod

from mlgraph.core.elements import C_TYPES, ELEMENTS, is_integer, item_size, unsigned_like
from mlgraph.dialects.attributes import Text
from mlgraph.dialects.gpu import (
    PER_REGISTER,
    AwaitCopiesOp,
    BarrierOp,
    BlockIdOp,
    CommitCopiesOp,
    CopyAsyncOp,
    LoadMatricesOp,
    LoadVectorOp,
    MmaOp,
    PackOp,
    RoundOp,
    SharedOp,
    ShuffleOp,
    StoreVectorOp,
    ThreadIdOp,
)
from mlgraph.dialects.index import Index, Quotient, spell
from mlgraph.dialects.kernel import Indexed, KernelOp, LoopOp, StoreOp, VerbatimOp
from mlgraph.dialects.types import AnyValue, IndexType, Scalar
from mlgraph.transforms.emit.writer import Writer, prelude_file

_PRELUDE = ("cuda_start.cuh", "common.h", "cuda_routines.cuh")
_NARROW = 2**31 - 1  # an index that stays below this is computed in 32 bits
_WORD = 4  # bytes: the least that CUDA shuffles, or updates atomically


class _CudaWriter(Writer):
    language = "cuda"

    def function(self) -> str:
        assert self.kernel.threads is not None
        parameters = ", ".join(self.parameters("__restrict__"))
        bounds = f"__launch_bounds__({prod(self.kernel.threads.data)})"
        with self.braces(f'extern "C" __global__ void {bounds} {self.kernel.symbol.data}({parameters})'):
            self.block(self.kernel.block)
        return "\n".join(self.lines) + "\n"

    def is_exclusive(self, buffer: int) -> bool:
        """A block in a loop reads what its other threads wrote, and no barrier renews a restricted value."""
        is_exchanged = self.kernel.schedule == Text("loop in blocks") and buffer in self.kernel.written.data
        return super().is_exclusive(buffer) and not is_exchanged

    def type_of(self, value: AnyValue) -> str:
        if isinstance(value.type, IndexType):
            return "i32" if value.type.size < _NARROW else "i64"
        return super().type_of(value)

    def index(self, op: Indexed) -> str:
        cast = "" if _magnitude(op.index) < _NARROW else "(i64)"
        return spell(op.at.data, lambda number: cast + self.name(op.inputs[op.LEADING + number]), "/")

    def write_for(self, op: LoopOp) -> None:
        self.index_type = self.type_of(op.block.args[0])
        super().write_for(op)

    def write_block_id(self, op: BlockIdOp) -> None:
        self.define(op.value, "blockIdx.x")

    def write_thread_id(self, op: ThreadIdOp) -> None:
        self.define(op.value, "threadIdx.x")

    def write_shared(self, op: SharedOp) -> None:
        type_ = op.value.type
        self.line(f"__shared__ __align__(16) {C_TYPES[type_.dtype]} {self.name(op.value)}[{type_.size}];")

    def write_barrier(self, _: BarrierOp) -> None:
        self.line("__syncthreads();")

    def write_shuffle(self, op: ShuffleOp) -> None:
        widened = "(int)" * (item_size(op.x.type.dtype) < _WORD)
        self.define(op.value, f"__shfl_xor_sync(0xffffffffu, {widened}{self.name(op.x)}, {op.distance.data})")

    def write_load_vector(self, op: LoadVectorOp) -> None:
        buffer, name = op.inputs[0], f"{self.name(op.value)}s"
        dtype, length = buffer.type.dtype, len(op.results)
        vector, elements = _vector(dtype, length), [f"{name}.at[{n}]" for n in range(length)]
        if item_size(dtype) == 1 and length > 4:
            # NVRTC 13 miscompiles a vector of 16 bytes: a sum with each word's low byte is not sign-extended.
            vector = f"mlg_vector<u32, {length // 4}>"
            elements = [f"({C_TYPES[dtype]})({name}.at[{n // 4}] >> {n % 4 * 8})" for n in range(length)]
        self.line(f"{vector} {name} = *(const {vector} *)&{self.name(buffer)}[{self.index(op)}];")
        for result, element in zip(op.outputs, elements):
            self.define(result, element + " != 0" * (dtype == "bool"))

    def write_pack(self, op: PackOp) -> None:
        dtype = op.value.type.dtype
        scalars = ", ".join("(b8)" * (dtype == "bool") + self.name(each) for each in op.inputs)
        self.line(f"{_vector(dtype, len(op.inputs))} {self.name(op.value)} = {{{{{scalars}}}}};")

    def write_store_vector(self, op: StoreVectorOp) -> None:
        pack, buffer = op.inputs[:2]
        vector = _vector(pack.type.dtype, pack.type.size)
        self.line(f"*({vector} *)&{self.name(buffer)}[{self.index(op)}] = {self.name(pack)};")

    def ptx(
        self, instruction: str, results: Sequence[Scalar] = (), inputs: Sequence[str] = (), *, memory: bool
    ) -> None:
        """Inline PTX, whose operands are numbered from the results on."""
        for result in results:
            self.line(f"{self.type_of(result)} {self.name(result)};")
        outputs = ", ".join(self.register(each, "=") for each in results)
        clobbers = ' : "memory"' * memory
        self.line(f'asm volatile("{instruction};" : {outputs} : {", ".join(inputs)}{clobbers});')

    def register(self, value: Scalar, modifier: str = "") -> str:
        return f'"{modifier}{"f" if value.type.dtype == "f32" else "r"}"({self.name(value)})'

    def in_shared(self, op: Indexed) -> str:
        """The offset is added in 32 bits, where NVRTC can make its constant a part of the instruction."""
        buffer = op.inputs[0]
        offset = f"{item_size(buffer.type.dtype)} * ({self.index(op)})"
        return f'"r"((u32)__cvta_generic_to_shared({self.name(buffer)}) + {offset})'

    def write_mma(self, op: MmaOp) -> None:
        format_ = op.format.data
        name = f"mma.sync.aligned.m16n8k{8 * PER_REGISTER[format_]}.row.col.f32.{format_}.{format_}.f32"
        operands = ", ".join(_registers(*each) for each in ((0, 4), (4, 8), (8, 10), (10, 14)))
        self.ptx(f"{name} {operands}", op.outputs, [*map(self.register, op.inputs)], memory=False)

    def write_round(self, op: RoundOp) -> None:
        format_ = op.format.data  # of two halves, PTX takes the upper one first
        instruction = "cvt.rna.tf32.f32 %0, %1" if format_ == "tf32" else f"cvt.rn.{format_}x2.f32 %0, %2, %1"
        self.ptx(instruction, op.outputs, [*map(self.register, op.inputs)], memory=False)

    def write_load_matrices(self, op: LoadMatricesOp) -> None:
        count, row = len(op.results), self.in_shared(op)
        name = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * op.transposed.data}.shared.b16"
        self.ptx(f"{name} {_registers(0, count)}, [%{count}]", op.outputs, [row], memory=True)

    def write_copy_async(self, op: CopyAsyncOp) -> None:
        address, (condition, source) = op.inputs[0].owner, map(self.name, op.inputs[1:3])
        assert isinstance(address, Indexed)
        inputs = self.in_shared(address), f'"l"({source} + ({self.index(op)}))', f'"r"({condition} ? 16 : 0)'
        self.ptx("cp.async.cg.shared.global [%0], [%1], 16, %2", (), inputs, memory=True)

    def write_commit_copies(self, _: CommitCopiesOp) -> None:
        self.ptx("cp.async.commit_group", memory=True)

    def write_await_copies(self, op: AwaitCopiesOp) -> None:
        self.ptx(f"cp.async.wait_group {op.pending.data}", memory=True)

    def write_store(self, op: StoreOp) -> None:
        if not op.combine:
            super().write_store(op)
            return
        kind, dtype = op.combine.data, op.buffer.type.dtype
        place, value = f"&{self.name(op.buffer)}[{self.index(op)}]", self.name(op.inputs[0])
        has_atomics = item_size(dtype) >= _WORD
        if kind == "sum" and has_atomics:
            summed = C_TYPES[ELEMENTS[dtype].compute]  # CUDA adds 64-bit integers only as unsigned
            self.line(f"atomicAdd(({summed} *){place}, ({summed}){value});")
        elif kind in ("max", "min") and is_integer(dtype) and has_atomics:
            self.line(f"atomic{kind.title()}({place}, {value});")
        else:
            word, element = unsigned_like(ELEMENTS[dtype].compute), C_TYPES[dtype]
            combined = self.combined(kind, dtype, "old", value)
            self.line(
                f"mlg_update<{word}>({place}, [=]({element} old) {{ return ({element})({combined}); }});"
            )

    def write_verbatim(self, op: VerbatimOp) -> None:
        """NVRTC takes letters beyond ASCII in a name only as universal character names."""
        start = len(self.lines)
        super().write_verbatim(op)
        self.lines[start:] = [
            line if line.startswith("#line") else re.sub(r"[^\0-\xa0]", lambda c: f"\\U{ord(c[0]):08x}", line)
            for line in self.lines[start:]
        ]


def _vector(dtype: str, length: int) -> str:
    return f"mlg_vector<{C_TYPES[dtype]}, {length}>"


def _registers(start: int, stop: int) -> str:
    return "{" + ", ".join(f"%{number}" for number in range(start, stop)) + "}"


def _magnitude(index: Index) -> int:
    """A bound on every partial result, in whatever order the terms are added."""
    total = widest = abs(index.constant)
    for atom, factor in index.terms.items():
        if isinstance(atom, Quotient):
            widest = max(widest, _magnitude(atom.numerator))
        total += abs(factor) * Index(0, {atom: 1}).bounds[1]
    return max(total, widest)


def cuda_source(kernels: Sequence[KernelOp]) -> tuple[tuple[str, ...], dict[str, str]]:
    """The prelude's parts, and the text of each kernel by its name. Together they are one module.

    Custom kernels come last, since their `#line` lasts to the end of the text.
    """
    compiled = [kernel for kernel in kernels if kernel.threads]
    if not compiled:
        return (), {}
    compiled.sort(key=lambda kernel: isinstance(kernel.block.first_op, VerbatimOp))
    writers = [_CudaWriter(kernel) for kernel in compiled]
    functions = {writer.kernel.symbol.data: writer.function() for writer in writers}
    instances = dict.fromkeys(instance for writer in writers for instance in writer.instances)
    return (*map(prelude_file, _PRELUDE), *instances), functions
