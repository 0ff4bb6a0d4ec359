"""Finds custom kernels in generated source, and traces to them what a compiler or the loader complains of."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlgraph.core.errors import CompileError, DeviceError, Error, Place
from mlgraph.core.plan import Kernel
from mlgraph.core.symbols import LINK_PRAGMA

INSTALL_HINT = "install a C compiler (apt install gcc g++, or xcode-select --install), or name one in CC"
_KERNEL_HEADER = r'(?:static inline void (\w+)_task|extern "C" __global__ void \S+ (\w+))\('


class UserLine(NamedTuple):
    """A line of generated source that `#line` gives to a user's file."""

    kernel: str  # its name for messages
    place: Place
    text: str


def user_lines(source: str, title_of: Callable[[str], str] = str) -> list[UserLine]:
    """`title_of` takes the name that a kernel has in the source."""
    if "#line" not in source:
        return []
    import json  # which a warm start without custom kernels does without

    lines, name, place = [], "", None
    for line in source.split("\n"):
        if header := re.match(_KERNEL_HEADER, line):
            name, place = header[1] or header[2], None
        elif directive := re.fullmatch(r'#line (\d+) (".*")', line):
            place = Place(json.loads(directive[2]), int(directive[1]), 1)
        elif place:
            lines.append(UserLine(title_of(name), place, line))
            place = place._replace(line=place.line + 1)
    return lines


def titles_of(kernels: Sequence[Kernel]) -> Callable[[str], str]:
    titles = {each.name: each.title for each in kernels}
    return lambda name: titles.get(name, name)


def linked_libraries(lines: Sequence[UserLine]) -> dict[str, UserLine]:
    """Each one's name or path, and the line that asks for it."""
    if not (pragmas := [each for each in lines if each.text.startswith(LINK_PRAGMA)]):
        return {}
    import json

    return {name: each for each in pragmas for name in json.loads(each.text.removeprefix(LINK_PRAGMA))}


def blame_library(complaint: str, lines: Sequence[UserLine]) -> CompileError | None:
    """The error for a custom kernel's library, if that is what the linker or the loader complains of."""
    for name, (kernel, place, _) in linked_libraries(lines).items():
        mention = re.escape(name.rpartition("/")[2]) if "/" in name else rf"(-l|lib|'){re.escape(name)}\b"
        if match := re.search(f".*{mention}.*", complaint):
            hint = "give its path, or put its folder in both LIBRARY_PATH and LD_LIBRARY_PATH"
            return CompileError(f"the kernel {kernel} cannot link {name}: {match[0]}", place, hint)
    return None


def diagnose(log: str, lines: Sequence[UserLine], compiler: str) -> Error:
    """A compiler's log as the user's error, if it is in a custom kernel, and else as the device's."""
    user_files = {each.place.file for each in lines}
    pattern = r"^(.+?)(?::(\d+):(?:(\d+):)?|\((\d+)\):) (?:fatal |catastrophic )?error[^:\n]*: (.*)$"
    for match in re.finditer(pattern, log, re.MULTILINE):
        if match[1] in user_files:
            return CompileError(
                f"in a kernel's body: {match[5]}",
                Place(match[1], int(match[2] or match[4]), int(match[3] or 1)),
            )
    if error := blame_library(log, lines):
        return error
    detail = "\n".join(f"    {line}" for line in log.strip().splitlines()[:12])
    is_full = re.search("No space left|quota exceeded", log)
    return DeviceError(
        f"the compiler '{compiler}' failed" + f":\n{detail}" * bool(detail),
        hint="make room, or set MLGRAPH_CACHE_DIR and TMPDIR to other folders" if is_full else INSTALL_HINT,
    )


def blame_symbol(symbol: str, lines: Sequence[UserLine]) -> CompileError | None:
    """The error at the first mention of an undefined symbol in a custom kernel, if there is one."""
    if mangled := re.match(r"_Z(\d+)(.*)", symbol):  # a C++ function
        symbol = mangled[2][: int(mangled[1])]
    for kernel, place, line in lines:
        if not line.startswith(LINK_PRAGMA) and (mention := re.search(rf"\b{symbol}\b", line)):
            return CompileError(
                f"the kernel {kernel} uses '{symbol}', which is declared but not defined",
                place._replace(column=mention.start() + 1),
                hint='name the library that defines it, as in c(link=["gsl"]); a CUDA body can link none',
            )
    return None


def has_static_variables(lines: Sequence[UserLine]) -> bool:
    """Whether a custom kernel may keep something from one call to the next."""
    return any(re.search(r"\b(static(?! +inline)|__device__|__managed__)\b", each.text) for each in lines)
