"""Between the lexer and the parser: where statements end, and which words are keywords."""

from __future__ import annotations

import keyword
import unicodedata
from collections.abc import Iterator
from types import MappingProxyType

from lark import Token
from lark.lark import PostLex

# Each is a keyword only at the start of a statement, and only before one of these tokens.
_OPENING_WORDS = MappingProxyType(
    {
        "default": ("_DEFAULT", ("NAME",)),
        "const": ("_CONST", ("NAME",)),
        "state": ("_STATE", ("NAME",)),
        "ref": ("_REF", ("NAME",)),
        "graph": ("_GRAPH", ("NAME",)),
        "kernel": ("_KERNEL", ("NAME",)),
        "on": ("_ON", ("NAME",)),
        "unroll": ("UNROLL", ("FOR",)),
        "break": ("JUMP", ("_END",)),
        "continue": ("JUMP", ("_END",)),
    }
)


class Layout(PostLex):
    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        tokens = _with_statement_ends(stream)
        previous, number = "_END", 0
        while number < len(tokens):
            token = tokens[number]
            following = tokens[min(number + 1, len(tokens) - 1)]
            if token == "is" or (token == "not" and following == "in"):
                pair = following == ("not" if token == "is" else "in")
                token = token.update("COMPARE", f"{token} {following}" if pair else "is")
                number += pair
            elif token.type == "LAMBDA" and following.type not in ("NAME", "COLON"):  # meant as a name
                token = token.update("RESERVED")
            elif token.type == "NAME":
                kind, before = _OPENING_WORDS.get(token.value, ("", ()))
                if previous in ("_END", "LBRACE") and following.type in before:
                    token = token.update(kind)
                elif token == "sparse" and following.type == "NAME" and following != "is":
                    token = token.update("SPARSE")
                elif keyword.iskeyword(token.value):
                    token = token.update("RESERVED")
                elif not token.isascii():  # an accent may be typed as one character or as two
                    token = token.update(value=unicodedata.normalize("NFC", token))
            yield token
            previous, number = token.type, number + 1


def _with_statement_ends(stream: Iterator[Token]) -> list[Token]:
    """Lines run on inside brackets and around `else`, and before `{` and `->`. `}` ends a statement too."""
    tokens: list[Token] = []
    depth = 0
    for token in stream:
        kind = token.type
        depth += (kind in ("LPAR", "LSQB")) - (kind in ("RPAR", "RSQB"))
        if kind == "_END" and token == "\n" and (depth > 0 or (tokens and tokens[-1].type == "ELSE")):
            continue
        if kind in ("LBRACE", "ELSE") or token == "->":
            while tokens and tokens[-1].type == "_END":
                tokens.pop()
        if kind == "RBRACE":
            tokens += token.update("_END"), token, token.update("_END", "\n")
        else:
            tokens.append(token)
    if tokens:
        last = tokens[-1]
        tokens.append(Token("_END", "", last.end_pos, last.end_line, last.end_column))
    return tokens
