"""Builds an export for a GPU: with nvcc for a card, or else with the emulator in the place of both."""

import os
import re
import subprocess
from pathlib import Path

from mlgraph.exec.gpu.emulator.launcher import KERNEL_FLAGS, SCHEDULER_FLAGS
from mlgraph.exec.gpu.emulator.source import entries_of, scheduler_source, text_of, translation_unit
from mlgraph.exec.storage.cache import Cache


def scheduler():
    """The path of the emulator's own part, as a library."""
    path = Cache().directory / "fibers.so"
    if not path.exists():
        draft = path.with_suffix(f".{os.getpid()}.so")
        command = ["cc", "-shared", "-fPIC", "-xc", "-", *SCHEDULER_FLAGS, "-o", draft]
        subprocess.run(command, input=scheduler_source().encode(), check=True)
        draft.replace(path)
    return path


def build_for_gpu(
    device,
    source,
    *words,
):
    """`words` are the compiler's other inputs, and its output."""
    if device != "emulator":
        shared = ["-Xcompiler", "-fPIC"] * ("-shared" in words)
        subprocess.run(["nvcc", "-O2", "--fmad=false", "-arch=native", *shared, source, *words], check=True)
        return
    cuda = re.sub(r"^static __global__", 'extern "C" __global__', source.read_text(), flags=re.MULTILINE)
    rows = [
        f"{{(const void *){name}, run_{name}, {len(entry.types)}, {entry.most_threads}}},"
        for name, entry in entries_of(cuda).items()
    ]
    fake = Path(__file__).with_name("fake_cuda.h").read_text()
    emulated = source.with_suffix(".cpp")
    emulated.write_text(
        translation_unit(cuda).replace(text_of("fibers.h"), text_of("fibers.h") + fake, 1)
        + f"static const FakeKernel fake_kernels[] = {{{''.join(rows)}}};\n"
        + "static const FakeKernel *fake_kernel(const void *function) {\n"
        + "    for (auto &each : fake_kernels) if (each.function == function) return &each;\n"
        + "    abort();\n}\n"
    )
    command = ["c++", *KERNEL_FLAGS, "-march=native", "-fPIC", emulated, scheduler(), *words]
    subprocess.run([*command, "-pthread"], check=True)
