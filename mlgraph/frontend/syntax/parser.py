"""From the bytes of a file to its syntax tree, with errors that say what was expected."""

from __future__ import annotations

import codecs
import threading
import unicodedata
from functools import cache
from pathlib import Path
from types import MappingProxyType

from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken

from mlgraph.core.errors import CompileError, Place
from mlgraph.frontend.syntax import habits
from mlgraph.frontend.syntax.layout import Layout
from mlgraph.frontend.syntax.nodes import Declaration, Default
from mlgraph.frontend.syntax.tree import TreeBuilder

_TOKEN_NAMES = MappingProxyType(
    {
        "NAME": "a name",
        "_END": "the end of the statement",
        "STRING": "a string",
        "SPARSE": "'sparse'",
        "AUGMENT": "'+='",
    }
)
# Whatever can go on with an expression. Listing these would hide the one token that is missing.
_CONTINUATIONS = frozenset(
    ["SIGN", "OPERATOR", "POWER", "COMPARE", "AND", "OR", "IF", "IN", "DOT", "LPAR", "LSQB", "AUGMENT", "FOR"]
)
_CLOSERS = MappingProxyType({"(": ")", "[": "]", "{": "}"})


def decode(data: bytes) -> str:
    """Text as editors save it: UTF-8, UTF-16 or UTF-32, and failing those, Windows-1252 line by line."""
    if data[:4] in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return data.decode("utf-32", "replace")
    if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return data.decode("utf-16", "replace")
    if b"\0" in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", "replace")

    def decode_line(line: bytes) -> str:
        try:
            return line.decode()
        except UnicodeDecodeError:
            return line.decode("cp1252", "replace")

    return "".join(map(decode_line, data.splitlines(keepends=True)))


def normalise(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


class Parser:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._builder = TreeBuilder()
        grammar = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
        self._lark = Lark(
            grammar, start="file", parser="lalr", lexer="basic", postlex=Layout(), transformer=self._builder
        )

    def parse(self, text: str, file: str, lines_before: int = 0) -> list[Declaration | Default]:
        with self._lock:
            self._builder.file_name, self._builder.lines_before = file, lines_before
            return self._parse(text, file)

    def _parse(self, text: str, file: str) -> list[Declaration | Default]:
        try:
            return self._lark.parse(text)  # type: ignore[return-value]
        except UnexpectedCharacters as error:
            raise _stray_character(error.char, Place(file, error.line, error.column)) from None
        except UnexpectedToken as error:
            raise self._unexpected(error, text) from None

    def _unexpected(self, error: UnexpectedToken, text: str) -> CompileError:
        token, place = error.token, self._builder.place(error.token)
        if token.type == "RESERVED" or (token.type == "LAMBDA" and "NAME" in error.accepts):
            advice = habits.KEYWORDS.get(token.value, "choose another name")
            return CompileError(f"'{token}' is a reserved word", place, advice)
        unclosed = self._unclosed_bracket(text)
        at_end = token.type == "$END" or not token.value
        if unclosed and (at_end or (unclosed != "{" and self._builder.place(unclosed).line < place.line)):
            return CompileError(f"this '{unclosed}' is never closed", self._builder.place(unclosed))

        accepted = set(error.accepts)
        hint = habits.syntax_advice(text.split("\n")[(token.line or 1) - 1], place.column)
        if "_KERNEL" in accepted:
            expected = "const, state, ref, graph, kernel or import"
            hint = hint or ("it closes no block" if token == "}" else "statements belong inside a graph")
        elif "RETURN" in accepted:
            expected = "a statement"
        elif "NUMBER" in accepted:
            expected = "an expression"
        else:
            accepted -= _CONTINUATIONS if "SIGN" in accepted else set()
            expected = " or ".join(sorted(map(self._spelling, accepted - {"$END"})))
        found = (
            "the end of the file" if at_end else "the end of the line" if token == "\n" else f"'{token[:40]}'"
        )
        return CompileError(f"expected {expected}, but found {found}", place, hint)

    def _unclosed_bracket(self, text: str) -> Token | None:
        """The last bracket that is still open where its block, or the file, ends."""
        opened: list[Token] = []
        for token in self._lark.lex(text):
            if token.type in ("LPAR", "LSQB", "LBRACE"):
                opened.append(token)
            elif token.type in ("RPAR", "RSQB", "RBRACE"):
                if not opened or token != _CLOSERS[opened[-1]]:
                    return opened[-1] if opened and token == "}" else None
                opened.pop()
        return opened[-1] if opened else None

    def _spelling(self, kind: str) -> str:
        return _TOKEN_NAMES.get(kind) or f"'{self._lark.get_terminal(kind).pattern.value}'"


@cache
def shared_parser() -> Parser:
    """Building one takes a tenth of a second."""
    return Parser()


def _stray_character(char: str, place: Place) -> CompileError:
    if char in "\"'":
        return CompileError("this string is never closed", place)
    name = unicodedata.name(char, f"U+{ord(char):04X}").lower()
    hint = None
    if "quotation mark" in name:
        hint = 'this is a curly quote: use straight quotes, "'
    elif "minus" in name or "dash" in name:
        hint = "use the plain hyphen, -"
    elif char == "?":
        hint = "write 'a if condition else b'"
    elif char == "!":
        hint = "write 'not' for a scalar, and '~' for a tensor"
    return CompileError(f"unexpected character {char!r} ({name})", place, hint)
