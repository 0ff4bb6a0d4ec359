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


def text_of(name: str, folder: str = os.path.dirname(__file__)) -> str:
    """A file without its `#include`s of the others, to stand after them in one text."""
    with open(os.path.join(folder, name), encoding="utf-8") as file:
        return "".join("\n" if line.startswith('#include "') else line for line in file)


def _joined(files: tuple[str, ...]) -> str:
    return "".join(["#define MLG_API static\n", *(f'#line 1 "{name}"\n{text_of(name)}' for name in files)])
