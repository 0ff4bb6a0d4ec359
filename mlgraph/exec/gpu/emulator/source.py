"""Makes a C++ translation unit of CUDA text. The kernels' own text stays where it is, line for line."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import NamedTuple

from mlgraph.core.errors import Place
from mlgraph.exec.gpu.emulator.inline_ptx import with_emulated_ptx

_KERNEL = re.compile(
    r'^extern "C" __global__ void __launch_bounds__\((\d+)\) (\w+)\((.*)\) \{$', re.MULTILINE
)
# Comments and strings come first, so that the word is not found inside one.
_SHARED = re.compile(
    r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|(?P<shared>(?:\bstatic\s+)?\b__shared__\b[^;]*;)', re.DOTALL
)


class Entry(NamedTuple):
    """A kernel, as its text declares it."""

    most_threads: int
    types: tuple[str, ...]  # that its parameters point to
    names: dict[int, str]  # that a custom kernel has for them
    place: Place | None  # of a custom kernel's body


def text_of(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def scheduler_source() -> str:
    return text_of("fibers.h") + text_of("fibers.c")


def entries_of(cuda: str) -> dict[str, Entry]:
    entries, matches = {}, list(_KERNEL.finditer(cuda))
    for match, end in zip(matches, [*(each.start() for each in matches[1:]), len(cuda)]):
        body = cuda[match.end() : end]
        line = re.search(r'^#line (\d+) (".*")$', body, re.MULTILINE)
        entries[match[2]] = Entry(
            int(match[1]),
            tuple(re.findall(r"(\w+) \*", match[3])),
            {int(number): name for name, number in re.findall(r"\*(\w+) = mlg_(\d+);", body)},
            Place(json.loads(line[2]), int(line[1]), 1) if line else None,
        )
    return entries


def translation_unit(cuda: str) -> str:
    """For each kernel there is `void run_NAME(mlg_machine *, void **buffers)`, which runs one thread."""
    kernels = with_emulated_ptx(cuda)
    headers = ["fibers.h", "device.h", *(["instructions.h"] if kernels != cuda else [])]
    parts = [*map(text_of, headers), _SHARED.sub(_poisoned, kernels), '#line 1 "entries"']
    for name, entry in entries_of(cuda).items():
        arguments = ", ".join(f"({type_} *)buffers[{number}]" for number, type_ in enumerate(entry.types))
        header = f'extern "C" void run_{name}(mlg_machine *gpu, void **buffers)'
        parts.append(f"{header} {{ mlg_gpu = gpu; {name}({arguments}); }}")
    return "\n".join([*parts, ""])


def _poisoned(match: re.Match[str]) -> str:
    if not match["shared"]:
        return match[0]
    declarators = re.sub(r"\[[^\]]*\]|<[^>]*>|\([^)]*\)", "", match[0])
    names = re.findall(r"(\w+)\s*[,;]", declarators)
    return match[0].removeprefix("static") + "".join(f" MLG_POISON({name})" for name in names)
