"""Syntax highlighting for `.mlg`, which Pygments finds through an entry point."""

from __future__ import annotations

from typing import Any, ClassVar

from pygments.lexer import RegexLexer, bygroups, using, words
from pygments.lexers.c_cpp import CppLexer
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Whitespace

from mlgraph.core.elements import DTYPES

_MARKS = r"\u0300-\u036f\u0483-\u0489\u0591-\u05c7\u064b-\u065f\u0900-\u0eff\u1000-\u17ff"
_NAME = rf"[^\W\d][\w{_MARKS}]*"
# The language's own words are keywords only before a name, and `state if done else ...` has none.
_BEFORE_NAME = r"(?=[ \t]+(?!(?:and|else|for|if|in|is|not|or)\b)[^\W\d])"
_CONTROL = ("as", "assert", "break", "continue", "else", "for", "if", "import", "lambda", "return", "while")


class MlgLexer(RegexLexer):
    name = "mlgraph"
    aliases = ("mlg",)
    filenames = ("*.mlg",)

    tokens: ClassVar[dict[str, list[Any]]] = {
        "root": [
            (r"[\s\u200b\ufeff]+|\\\n", Whitespace),
            (r"#.*", Comment.Single),
            (rf"(graph|kernel)([ \t]+)({_NAME})(?=\s*\()", bygroups(Keyword, Whitespace, Name.Function)),
            (rf"(const|state|ref){_BEFORE_NAME}", Keyword.Declaration),
            (r"default(?=[ \t]+f(32|64)\b)|on(?=[ \t]+[cg]pu\b)|unroll(?=[ \t]+for\b)", Keyword),
            (rf"sparse{_BEFORE_NAME}", Keyword.Type),
            (words(_CONTROL, suffix=r"\b"), Keyword),
            (words(("and", "in", "is", "not", "or"), suffix=r"\b"), Operator.Word),
            (words(("False", "None", "True"), suffix=r"\b"), Keyword.Constant),
            (words(DTYPES, suffix=r"\b"), Keyword.Type),
            # In practice a long string is the body of a kernel.
            (r"(\"\"\"|''')([\s\S]*?)(\1)", bygroups(String, using(CppLexer), String)),
            (r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'""", String),
            (r"0[xXoObB][0-9a-fA-F_]+|(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?[jJ]?", Number),
            (_NAME, Name),
            (r":=|->|[-+*/%@&|^~<>=!]+", Operator),
            (r"[()\[\]{},:;.]", Punctuation),
        ]
    }
