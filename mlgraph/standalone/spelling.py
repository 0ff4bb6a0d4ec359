"""Users' text as C: names, strings and comments that mean nothing more to the compiler."""

from __future__ import annotations

import re
import textwrap
import unicodedata
from collections.abc import Iterable

WIDTH = 116

# The keywords of C and C++, and what standard headers and compilers define in lower case or as one letter.
_RESERVED = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class
co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype
default delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline
int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public
register reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast
struct switch template this thread_local throw true try typedef typeid typename typeof typeof_unqual union
unsigned using virtual void volatile wchar_t while xor xor_eq complex errno I imaginary linux noreturn
stderr stdin stdout unix
"""
_MACROS_AND_TYPES = r"[A-Z][A-Z0-9_]{2,}|(u?int\d+|size)_t"


def identifier(text: str) -> str:
    """A letter beyond ASCII loses its accent, or is spelt out, as `mu`."""
    text = re.sub(r"[^\W\0-\x7f]", lambda x: _spelt_out(x[0]), text)
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_") or "x"
    return f"x{name}" if name[0].isdigit() else name


def _spelt_out(letter: str) -> str:
    plain = unicodedata.normalize("NFKD", letter)[0]
    return plain if plain.isascii() else unicodedata.name(plain, "x").split()[-1].lower()


class Names:
    """Hands out identifiers that differ even in upper case."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {each.upper() for each in taken}

    def fresh(self, text: str) -> str:
        name = identifier(text)
        if name in _RESERVED.split() or re.fullmatch(_MACROS_AND_TYPES, name):
            name += "_"
        while name.upper() in self._taken:
            name += "_"
        self._taken.add(name.upper())
        return name


def string(text: str) -> str:
    """With `?` escaped too, since two would start a trigraph."""
    data = text.encode(errors="backslashreplace").replace(b"\0", b"\\0")
    return '"' + "".join(chr(x) if 32 <= x < 127 and x not in b'"\\?' else f"\\{x:03o}" for x in data) + '"'


def comment(*paragraphs: str) -> str:
    """A paragraph that starts with a space keeps its lines. The others are filled."""
    filled = [each if each.startswith(" ") else textwrap.fill(each, WIDTH - 3) for each in paragraphs if each]
    lines = ["".join(map(_printable, line)) for line in "\n\n".join(filled).split("\n")]
    text = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", "\n".join(lines))
    return "/* " + textwrap.indent(text, "   ").lstrip() + " */"


def _printable(letter: str) -> str:
    """A backslash at the end of a line would join it to the next."""
    return "\N{REVERSE SOLIDUS OPERATOR}" if letter == "\\" else letter if letter.isprintable() else "?"


def wrapped(opening: str, items: Iterable[object], closing: str, indent: str = "    ") -> str:
    """Items between commas, on as few lines as hold them."""
    lines, texts = [opening], [str(each) for each in items]
    for number, text in enumerate(texts):
        text += "," * (number + 1 < len(texts))
        if number and len(lines[-1]) + len(text) >= WIDTH:
            lines.append(indent + text)
        else:
            lines[-1] += " " * bool(number) + text
    return "\n".join(lines) + closing
