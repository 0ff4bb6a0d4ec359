"""From the bytes of a file to its syntax tree, with errors that say what was expected."""

from __future__ import annotations

import codecs
import threading
import unicodedata
from functools import cache
from pathlib import Path

from lark import Lark, UnexpectedCharacters, UnexpectedToken

from mlgraph.errors import CompileError, Place
from mlgraph.frontend.layout import Layout
from mlgraph.frontend.syntax import Declaration
from mlgraph.frontend.tree import TreeBuilder

_PYTHON_HABITS = {
    "def": "write a function as 'graph name(parameters) { ... }'",
    "elif": "write 'else if'",
    "lambda": "there are no lambdas: declare a graph, and pass it by name",
    "class": "there are no classes: group values with record(...)",
    "break": "there is no 'break': use 'while', or an 'if' around the rest of the body",
    "continue": "there is no 'continue': put an 'if' around the rest of the body",
    "pass": "leave the braces empty",
    "from": 'write import "file.mlg" as name',
}
_TOKEN_NAMES = {"NAME": "a name", "_END": "the end of the statement", "STRING": "a string"}


def decode(data: bytes) -> str:
    """Text as editors save it: UTF-8 or UTF-16, and failing those, Windows-1252 line by line."""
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
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text)


class Parser:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._builder = TreeBuilder()
        grammar = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
        self._lark = Lark(
            grammar, start="file", parser="lalr", lexer="basic", postlex=Layout(), transformer=self._builder
        )

    def parse(self, text: str, file: str, lines_before: int = 0) -> list[Declaration]:
        with self._lock:
            self._builder.file_name, self._builder.lines_before = file, lines_before
            return self._parse(text, file)

    def _parse(self, text: str, file: str) -> list[Declaration]:
        try:
            return self._lark.parse(text)  # type: ignore[return-value]
        except UnexpectedCharacters as error:
            raise _stray_character(error.char, Place(file, error.line, error.column)) from None
        except UnexpectedToken as error:
            raise self._unexpected(error, text) from None

    def _unexpected(self, error: UnexpectedToken, text: str) -> CompileError:
        token, place = error.token, self._builder.place(error.token)
        if token.type == "RESERVED":
            return CompileError(f"'{token}' is a reserved word", place, _PYTHON_HABITS.get(token.value))
        accepted = error.interactive_parser.accepts()
        if token.type == "$END" or not token.value:
            closing = [
                text for kind, text in (("RPAR", ")"), ("RSQB", "]"), ("RBRACE", "}")) if kind in accepted
            ]
            missing = f"a '{closing[0]}' is missing" if closing else "a statement is unfinished"
            return CompileError(f"the file ends while {missing}", place)
        found = "the end of the line" if token == "\n" else f"'{token[:40]}'"
        hint = None
        if "_GRAPH" in accepted:
            expected = "const, state, ref, graph, kernel or import"
            hint = "statements belong inside a graph"
        elif "NUMBER" in accepted:
            expected = "a statement" if "RETURN" in accepted else "an expression"
            hint = "there are no dictionaries: use record(...)" if token == "{" else None
        else:
            operators = {"SIGN", "TIMES", "POWER", "PIPE", "CARET", "AMPERSAND", "COMPARE", "AND", "OR", "IF"}
            if "SIGN" in accepted:
                accepted -= {*operators, "IN", "DOT", "LPAR", "LSQB", "AUGMENT"}
            expected = " or ".join(sorted(map(self._spelling, accepted - {"$END"})))
            if token == ":" and "LBRACE" in accepted:
                hint = "a block is written in braces, not after a colon"
        return CompileError(f"expected {expected}, but found {found}", place, hint)

    def _spelling(self, kind: str) -> str:
        if kind in _TOKEN_NAMES or kind == "SPARSE":
            return _TOKEN_NAMES.get(kind, "'sparse'")
        return f"'{self._lark.get_terminal(kind).pattern.value}'"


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
    elif char == "!":
        hint = "write 'not' for a scalar, and '~' for a tensor"
    return CompileError(f"unexpected character {char!r} ({name})", place, hint)
