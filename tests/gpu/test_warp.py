"""The tensor cores' instructions: the emulator against NumPy, and a warp's products on them."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest
from gpu_cases import normal, only_with_tensor_cores, pytest_generate_tests  # noqa: F401
from numpy.testing import assert_array_equal
from xdsl.ir import Block

import mlgraph
from mlgraph.api.devices import Device
from mlgraph.core.plan import Kernel
from mlgraph.dialects.attributes import Int, Ints, Text
from mlgraph.dialects.index import Index
from mlgraph.dialects.kernel import KernelOp
from mlgraph.dialects.types import BufferType
from mlgraph.exec.gpu.interface import Span
from mlgraph.exec.storage.cache import Cache
from mlgraph.transforms.emit.cuda import cuda_source
from mlgraph.transforms.lower.gpu.thread import Thread
from mlgraph.transforms.lower.gpu.warp import SharedTile, Warp, padded

FORMATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32}
SIDE = 32


def chain(format_, is_transposed):
    """A kernel for `a @ b.T @ c.T`, or for `a.T @ b @ c`, which holds `a` in registers."""
    dtype = "f32" if format_ == "tf32" else "u16"
    types = [BufferType.of(each, (SIDE * SIDE,)) for each in (dtype, dtype, dtype, "f32")]
    name, written = Text(f"chain_{format_}_{is_transposed}"), Ints((3,))
    facts = {"device": Text("gpu"), "traffic": Int(0), "operations": Int(0)}
    kernel = KernelOp(Block(arg_types=types), symbol=name, written=written, **facts)
    thread = Thread(kernel, 1, 32)
    *operands, result = thread.block.args
    warp, pitch = Warp(thread, format_), padded(SIDE, dtype, is_transposed)
    a, b, c = tiles = [
        SharedTile(thread.shared(dtype, SIDE * pitch), Index(), pitch, is_transposed) for _ in operands
    ]
    with thread.loop(SIDE) as line:
        for operand, tile in zip(operands, tiles):
            thread.store(thread.load(operand, line * SIDE + thread.id), tile.buffer, line * pitch + thread.id)
    thread.barrier()
    first, second = warp.zeros(SIDE, SIDE), warp.zeros(SIDE, SIDE)
    warp.multiply(first, warp.hold(a, SIDE, SIDE) if is_transposed else a, b, SIDE)
    warp.multiply(second, first, c, SIDE)
    with thread.loop(second.share[0], "unroll") as i, thread.loop(second.share[1], "unroll") as j:
        thread.store(
            thread.load(second.registers, second.at(i, j)), result, warp.row(i) * SIDE + warp.column(j)
        )
    thread.finish("chain")
    kernel.verify()
    return kernel


def test_a_warp_multiplies_in_each_format_and_layout(gpu):
    device, cases = Device(gpu, Cache()).gpu, list(product(FORMATS, (False, True)))
    written = [chain(*each) for each in cases]
    kernels = [
        Kernel(each.symbol.data, "gpu", "chain", (1, 1, 1), (32, 1, 1), (3,), 0, 0) for each in written
    ]
    a, b, c = operands = np.random.default_rng(0).integers(-2, 3, (3, SIDE, SIDE)).astype(np.float32)
    with device.session():
        prelude, functions = cuda_source(written)
        module = device.load("\n".join((*prelude, *functions.values())), kernels)
        for (format_, is_transposed), kernel in zip(cases, kernels):
            bits, dtype = (np.float32, "f32") if format_ == "tf32" else (np.uint16, "u16")
            arrays = [device.upload(each.astype(FORMATS[format_]).view(bits)) for each in operands]
            arrays.append(device.empty("f32", (SIDE, SIDE)))
            spans = [Span(device.address(x), x.nbytes, y) for x, y in zip(arrays, [dtype] * 3 + ["f32"])]
            device.prepare(module, kernel, spans)()
            device.synchronize()
            assert_array_equal(arrays[3].get(), a.T @ b @ c if is_transposed else a @ b.T @ c.T, kernel.name)


def test_rounding_agrees_with_numpy(gpu):
    text = '''kernel k(x: f32[N]) -> (halves: u32[N], brains: u32[N], tensors: u32[N]) {
        cuda(grid=N, block=1) """
            int i = blockIdx.x;
            asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(halves[i]) : "f"(0.0f), "f"(x[i]));
            asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(brains[i]) : "f"(x[i]), "f"(0.0f));
            asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(tensors[i]) : "f"(x[i]));
        """
    }
    graph f(x) { return k(x) }'''
    ties = [1 + n * 2.0**-bits for n in (1, 3) for bits in (8, 11)]
    edges = np.float32([0, -0.0, np.inf, 65504, 65519, 65520, 2.0**-25, 3 * 2.0**-25, 2.0**-14, *ties])
    x = np.concatenate([edges, normal(500) * np.exp(8 * normal(500, seed=1))])
    halves, brains, tensors = mlgraph.loads(text, device=gpu).f(x)
    with np.errstate(over="ignore"):
        assert_array_equal(halves, x.astype(np.float16).view(np.uint16))
    assert_array_equal(brains >> 16, x.astype(ml_dtypes.bfloat16).view(np.uint16))
    fraction, exponent = np.frexp(np.abs(x).astype(float))
    nearest = np.copysign(np.ldexp(np.floor(fraction * 2**11 + 0.5), exponent - 11), x)
    assert_array_equal((tensors & ~np.uint32(0x1FFF)).view(np.float32), nearest)


def shared(place):
    return f'"r"((unsigned)__cvta_generic_to_shared({place}))'


def ldmatrix(place):
    return (
        f'asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%0}}, [%1];" : "=r"(r) : {shared(place)});'
    )


def copy(target, source, size=16):
    operands = f'{shared(target)}, "l"({source}), "r"({size})'
    return f'asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: {operands});'


COMMIT = 'asm volatile("cp.async.commit_group;");'
WAIT = 'asm volatile("cp.async.wait_group {};");'.format
BODIES = {  # name: (the body, what the error must say)
    "half_a_warp": (f"if (i < 16) {ldmatrix('s')}", "without the whole of its warp"),
    "two_statements": (
        f"if (i < 16) {{ {ldmatrix('s')} }} else {ldmatrix('s')}",
        "without the whole of its warp",
    ),
    "misaligned_row": (ldmatrix("s + 2"), "not a multiple of 16"),
    "row_outside": (ldmatrix("s + 16"), "outside its shared memory"),
    "misaligned_source": (copy("s", "x + 1"), "source that is not a multiple of 16"),
    "copies": (
        f"""if (i) return; s[0] = s[4] = s[8] = s[12] = 7;
        {copy("s", "x")} {copy("s + 4", "x", 0)} {COMMIT} {copy("s + 8", "x + 4")} {COMMIT}
        {copy("s + 12", "x")}
        y[0] = s[0]; {WAIT(1)} y[1] = s[0], y[2] = s[4], y[3] = s[8]; {WAIT(0)} y[4] = s[8], y[5] = s[12];""",
        None,
    ),
}


def test_the_emulator_refuses_what_ptx_leaves_undefined():
    start = "int i = threadIdx.x; unsigned r; __shared__ __align__(16) float s[16];"
    kernels = [
        f'kernel {name}(x: f32[8]) -> (y: f32[6]) {{ cuda(grid=1, block=32) """{start} {body}""" }}'
        for name, (body, _) in BODIES.items()
    ]
    choices = " else ".join(f"if which == {n} {{ y = {name}(x) }}" for n, name in enumerate(BODIES))
    text = "\n".join([*kernels, f"graph f(x, which: i64) {{ y = x[:6]; {choices}; return y }}"])
    f, x = mlgraph.loads(text, device="emulator").f, np.arange(1, 9, dtype=np.float32)
    for number, (name, (_, words)) in enumerate(BODIES.items()):
        if words:
            with pytest.raises(mlgraph.RunError, match=f"kernel {name} .*{words}"):
                f(x, number)
        else:  # a copy is there only after a wait for its group
            assert_array_equal(f(x, number), [np.nan, 1, 0, np.nan, 5, np.nan])
