"""What is ONNX's own in the program being written: its exporters' names, and the order of the text."""

from __future__ import annotations

import ast
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mlgraph.frontend.importers import tidy
from mlgraph.frontend.importers.script import WORD, Script, Stored, graph_text, listed


class OnnxScript(Script):
    def __init__(self) -> None:
        super().__init__(Path(__file__).with_name("operators"))
        self.sized_by_data: set[str] = set()  # which no `const` can be
        self._origin, self._origins = "", dict[ast.AST, str]()

    @contextmanager
    def writing_for(self, origin: str) -> Iterator[None]:
        outer, self._origin = self._origin, origin
        try:
            yield
        finally:
            self._origin = outer

    def write(self, statement: str) -> None:
        super().write(statement)
        self._note_origin(self.statements[-1])

    def compound(self, header: str, body: list[ast.stmt], otherwise: Sequence[ast.stmt] = ()) -> None:
        super().compound(header, body, otherwise)
        self._note_origin(self.statements[-1])

    def _note_origin(self, statement: ast.stmt) -> None:
        """A value keeps its origin when it is moved into the statement that uses it."""
        if self._origin:
            self._origins[statement] = self._origin
            if isinstance(statement, ast.Assign):
                self._origins[statement.value] = self._origin

    def origins(self) -> dict[str, list[tuple[range, str]]]:
        """For a `Legend`, once the text is finished."""
        found = {}
        for statement, origin in self._origins.items():
            if isinstance(statement, ast.stmt):
                line = next(tidy.lines([statement])).removesuffix(" {")
                found[line] = [(range(len(line)), origin)]
            if isinstance(statement, ast.Assign):
                for part, placed in zip(ast.walk(statement), ast.walk(ast.parse(line).body[0])):
                    if part in self._origins and isinstance(placed, ast.expr):
                        span = range(placed.col_offset, placed.end_col_offset or 0)
                        found[line].append((span, self._origins[part]))
        return found

    def fresh(self, original: str) -> str:
        text = unicodedata.normalize("NFKC", original.removesuffix(":0"))
        # PyTorch's path of modules: keep its numbers and its end.
        if path := re.fullmatch(r"/(.*)_output_0", text):
            *outer, last = path[1].split("/")
            text = " ".join([*(each for each in outer[:-1] if re.search(r"\d", each)), *outer[-1:], last])
        return super().fresh(text)

    def finish(
        self, parameters: Sequence[str], results: str, weights_file: str
    ) -> tuple[str, dict[str, Stored]]:
        """The text, and what it loads."""
        body, used = tidy.without_dead(self.statements)
        stored = {name: each for name, each in self.stored.items() if name in used}
        states = [name for name, each in stored.items() if each.keyword == "state"]
        varying = {*states, *self.sized_by_data, *(each.partition(":")[0] for each in parameters)}
        varying |= {word for each in parameters for word in WORD.findall(each.partition("[")[2])}
        constants, body = tidy.arranged(body, stored.keys() - states, varying)

        declarations = [each.declaration(name, weights_file) for name, each in stored.items()]
        declarations += [f"const {line}" for line in tidy.lines(constants)]
        trained = self.trained(stored)
        sections = [
            "\n".join(declarations),
            listed("ref weights = [", trained, "]") if trained else "",
            graph_text("main", parameters, tidy.lines(body), results),
            *self.helpers_for(used),
        ]
        return "\n\n".join(filter(None, sections)) + "\n", stored
