"""Compiles CUDA text with NVRTC, which needs no GPU.

NVRTC is called through its own C interface. CuPy would add options that change the numbers, and its bindings
to NVRTC are not public.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p, create_string_buffer
from typing import NamedTuple

from mlgraph.core.errors import DeviceError
from mlgraph.exec.diagnostics import diagnose, user_lines
from mlgraph.exec.gpu.toolkit import install_command, open_library
from mlgraph.exec.storage.cache import Cache, key_of

# No silent FMA: a value that is computed twice must have the same bits both times.
_OPTIONS = ("--std=c++17", "--fmad=false", "--diag-suppress=177,550")  # the two: unused names
# Removing CuPy leaves the NVRTC that came with it, which CuPy would load if it were imported before mlgraph.
_OLD_CARD_HINT = f"pip uninstall cupy-cuda13x nvidia-cuda-nvrtc, and {install_command(12)}"


class Compiled(NamedTuple):
    code: bytes  # machine code for an `sm_` architecture, and PTX for a `compute_` one
    ptx: str
    log: str


def compile_cuda(source: str, architecture: str, options: Sequence[str] = ()) -> Compiled:
    """ptxas may spill a few registers to fit one more block. Such a kernel is told that one block will do.

    To tell every kernel so would cost the others their occupancy, since ptxas then spends registers freely.
    """
    # What comes from NVRTC's own cache has no log from ptxas.
    options = ["--ptxas-options=--warn-on-spills", *["--no-cache"] * (version() >= (12, 9)), *options]
    compiled, relaxed = _compile(source, architecture, options), source
    for name in re.findall(r"spilled to local memory in function '(\w+)'", compiled.log):
        relaxed = re.sub(rf"(__launch_bounds__\(\d+)(\) {name}\()", r"\1, 1\2", relaxed)
    return compiled if relaxed == source else _compile(relaxed, architecture, options)


def _compile(source: str, architecture: str, options: Sequence[str]) -> Compiled:
    flags = [each.encode() for each in (f"--gpu-architecture={architecture}", *_OPTIONS, *options)]
    program = c_void_p()
    _call("CreateProgram", byref(program), source.encode(errors="replace"), b"mlgraph.cu", 0, None, None)
    try:
        status = open_library("nvrtc").nvrtcCompileProgram(
            program, len(flags), (c_char_p * len(flags))(*flags)
        )
        log = _text(program, "ProgramLog")
        if status:
            error = diagnose(log or f"its status was {status}", user_lines(source), "NVRTC")
            if isinstance(error, DeviceError):
                error.hint = None  # it is about C compilers
            raise error
        ptx = _text(program, "PTX")
        return Compiled(
            _output(program, "CUBIN") if architecture.startswith("sm_") else ptx.encode(), ptx, log
        )
    finally:
        _call("DestroyProgram", byref(program))


def ptx_of(source: str, architecture: str = "sm_80") -> str:
    return compile_cuda(source, architecture.replace("sm_", "compute_")).ptx


def module_for(source: str, capability: int, cache: Cache) -> bytes:
    """What the driver loads: machine code, or PTX if the GPU is newer than this NVRTC."""
    known = [each for each in _architectures() if each <= capability]
    if not known:
        major, minor = version()
        raise DeviceError(
            f"NVRTC {major}.{minor} no longer supports GPUs of compute capability {capability / 10}",
            hint=_OLD_CARD_HINT if major > 12 else "device='cpu' runs without one",
        )
    architecture = f"sm_{capability}" if capability in known else f"compute_{max(known)}"
    key = key_of("cuda module file", source, architecture, _OPTIONS, version())
    if (code := cache.get(key)) is None:
        code = compile_cuda(source, architecture).code
        cache.put(key, code)
    return code


def version() -> tuple[int, int]:
    major, minor = c_int(), c_int()
    _call("Version", byref(major), byref(minor))
    return major.value, minor.value


def _architectures() -> list[int]:
    count = c_int()
    _call("GetNumSupportedArchs", byref(count))
    architectures = (c_int * count.value)()
    _call("GetSupportedArchs", architectures)
    return list(architectures)


def _output(program: c_void_p, name: str) -> bytes:
    size = c_size_t()
    _call(f"Get{name}Size", program, byref(size))
    output = create_string_buffer(size.value)
    _call(f"Get{name}", program, output)
    return output.raw


def _text(program: c_void_p, name: str) -> str:
    return _output(program, name).rstrip(b"\0").decode(errors="replace")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(open_library("nvrtc"), f"nvrtc{name}")(*arguments):
        raise DeviceError(f"NVRTC failed: nvrtc{name} gave the status {status}")
