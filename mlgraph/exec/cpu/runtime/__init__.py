"""The CPU runtime's C, in three parts. Each file compiles alone, and only the last part knows Python.

platform.h, platform.c                      all that depends on the system or the processor
runtime.h, pool.c, undo.c, interpreter.c    runs a schedule
binding.c                                   makes a Python function of one

collectives.c reaches the other ranks over MPI. It is built apart, and only for a model that has some.
"""

import os

_FILES = ("platform.h", "platform.c", "runtime.h", "pool.c", "undo.c", "interpreter.c", "binding.c")


def runtime_source() -> str:
    """All the files as one text, for one run of the compiler and one cache key. Calls inline across it."""
    return _joined(_FILES)


def collectives_source() -> str:
    return _joined(("platform.h", "platform.c", "runtime.h", "collectives.c"))


def _joined(files: tuple[str, ...]) -> str:
    lines = ["#define MLG_API static\n"]
    for name in files:
        lines.append(f'#line 1 "{name}"\n')
        with open(os.path.join(os.path.dirname(__file__), name), encoding="utf-8") as file:
            lines += ["\n" if line.startswith('#include "') else line for line in file]
    return "".join(lines)
