"""Writes the pages of spec/ that come from definitions. A test fails when one is out of date."""

import ast
import contextlib
import inspect
import re
import sys
import tempfile
import textwrap
import tomllib
from importlib import import_module
from pathlib import Path

import numpy as np
from xdsl.ir import TypeAttribute
from xdsl.irdl import OptionalDef, VariadicDef

import mlgraph
from mlgraph.core.elements import DTYPES
from mlgraph.dialects import DIALECTS, parse_module
from mlgraph.dialects.elementwise import FUNCTIONS
from mlgraph.dialects.tensor import TENSOR
from mlgraph.frontend import limits
from mlgraph.frontend.elaborate.namespace import Definition
from mlgraph.frontend.elaborate.program import Program
from mlgraph.frontend.tensors.values import Builtin
from mlgraph.transforms import PASSES, Advance
from mlgraph.transforms.pipeline import PIPELINE

ROOT = Path(__file__).resolve().parents[1]
NOTICE = "<!-- Written by tools/write_spec.py. Change the definitions, then run `make spec`. -->"

LIMITS = {
    "OPERATIONS": "operations in one compiled graph, after unrolling",
    "STEPS": "statements, iterations and calls worked through at compile time",
    "CALL_DEPTH": "calls inside one another, and declarations that each use a later one",
    "NESTING": "expressions, blocks or lists inside one another",
    "RANK": "axes of a tensor",
    "LIST_LENGTH": "items of a list",
    "INTEGER_BITS": "bits of a compile-time integer",
    "ELEMENTS": "elements of a tensor",
    "EXCHANGED": "elements of a tensor in a collective",
}


def page(title, *parts):
    return "\n\n".join([NOTICE, f"# {title}", *filter(None, parts)]) + "\n"


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def fence(language, text):
    return f"```{language}\n{text.strip()}\n```"


def numbered(sentences):
    return "\n".join(f"{number}. {text}" for number, text in enumerate(sentences, 1))


def documentation(definition):
    return inspect.cleandoc(definition.__doc__ or "")


def words(name):
    return tomllib.loads((ROOT / "tools" / name).read_text(encoding="utf-8"))


# The library


def library_page():
    library, families = Program("", "").main.library, words("library.toml")
    described = {name for entries in families.values() for name in entries}
    for name in sorted({name for name in library if name[0] != "_"} - described - set(DTYPES)):
        if name not in FUNCTIONS:
            sys.exit(f"describe '{name}' in tools/library.toml")
        operands = ", ".join(["array([0.25, 1])"] * FUNCTIONS[name].arity)
        families["Elementwise"][name] = ["As in NumPy.", f"{name}({operands})"]
    parts = [
        "These names are in scope everywhere, unless a file declares its own. Arguments follow NumPy's.\n"
        "Each result below is what the example gives on the `reference` device."
    ]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        np.save("w.npy", np.array([1, 2], np.float32))
        for family, entries in families.items():
            parts += [f"## {family}", entries.pop("about", "")]
            rows = [
                [f"`{signature(name, library[name])}`", meaning, f"`{example}`", f"`{evaluated(example)}`"]
                for name, (meaning, example) in entries.items()
            ]
            parts.append(table(["name", "meaning", "example", "result"], rows))
    return page("The library", *parts)


def signature(name, value):
    if isinstance(value, Definition):
        source = (ROOT / "mlgraph/frontend/library" / value.node.place.file).read_text(encoding="utf-8")
        declared = re.search(rf"^graph {name}\((.*?)\)\s*\{{", source, re.MULTILINE | re.DOTALL)
        return f"{name}({' '.join(declared[1].split()).rstrip(',')})"
    if isinstance(value, Builtin):
        _, *parameters = inspect.signature(value.function).parameters.values()
        return name + bare(parameters)
    return name


def bare(parameters):
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def evaluated(example):
    body = example if "return " in example else f"return {example}"
    program = example if "graph " in example else f"graph main() {{ {body} }}"
    return spelled(mlgraph.loads(program, device="reference").main())


def spelled(result):
    """As the language would write it."""
    if isinstance(result, tuple) or np.ndim(result):
        return f"[{', '.join(map(spelled, result))}]"
    return str(round(float(result), 4) if np.asarray(result).dtype.kind == "f" else result)


# The dialects


def dialect_page(dialect):
    module = import_module(f"mlgraph.dialects.{dialect.name.removeprefix('mlg_')}")
    about = documentation(module).partition(": ")[2]
    promise = "" if dialect is TENSOR else "Its ops may change in any release. "
    parts = [about[0].upper() + about[1:], f"{promise}[The IR](../ir.md) gives the rules that all ops share."]
    if attributes := list(dialect.attributes):
        sigils = {each: "!" if issubclass(each, TypeAttribute) else "#" for each in attributes}
        rows = [
            [f"`{sigils[each]}{each.name}`", " ".join(documentation(each).split())] for each in attributes
        ]
        parts += ["## Types and attributes", table(["name", "meaning"], rows)]
    parts.append("## Ops")
    for op in dialect.operations:
        parts += [f"### {op.name}", documentation(op), "" if "\n1. " in documentation(op) else checks(op)]
        parts += [structure(op), tensor_example(op) if dialect is TENSOR else ""]
    if dialect is TENSOR:
        parts += ["## Elementwise functions", "The values of `fn` in `mlg_tensor.map`.", function_table()]
    return page(f"The `{dialect.name}` dialect", *parts)


def checks(op):
    """The constraints that an op's verifier states, for an op whose documentation does not."""
    messages = [
        node.args[-1].value
        for kind in reversed(op.__mro__)
        if kind.__module__.startswith("mlgraph")
        for node in ast.walk(ast.parse(inspect.getsource(kind)))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) == "self.require"
        and isinstance(node.args[-1], ast.Constant)
    ]
    listing = numbered(f"{text[0].upper()}{text[1:]}." for text in dict.fromkeys(messages))
    return listing and f"Its constraints, as the verifier words a breach of each:\n\n{listing}"


def structure(op):
    def described(name, definition):
        several = "any number" if isinstance(definition, VariadicDef) else ""
        count = "optional" if isinstance(definition, OptionalDef) else several
        kind = getattr(getattr(definition, "constr", None), "attr", None)
        notes = ", ".join(filter(None, [kind and kind.name.partition(".")[2], count]))
        return f"`{name.rstrip('_')}`" + f" ({notes})" * bool(notes)

    definition = op.get_irdl_definition()
    groups = {
        "Operands": definition.operands,
        "Properties": definition.properties.items(),
        "Regions": definition.regions,
        "Results": definition.results,
    }
    lines = [
        f"- {title}: {', '.join(described(*each) for each in all_)}" for title, all_ in groups.items() if all_
    ]
    if op in TENSOR.operations:
        make = getattr(op, "of", op)
        lines.append(f"- Python: `{make.__qualname__}{bare(inspect.signature(make).parameters.values())}`")
    return "\n".join(lines)


def tensor_example(op):
    given, examples = words("tensor_ops.toml").values()
    if (text := examples.get(op.name.partition(".")[2])) is None:
        return ""
    if '"main"' not in text:
        used = [f"{name} = {value}" for name, value in given.items() if re.search(rf"{name}\b", text)]
        body = textwrap.indent("\n".join([*used, text, "yield(%y)"]), "  ")
        text = f'func {{symbol = "main"}} do () {{\n{body}\n}}'
    text = re.sub(r"^( *(?:%[\w, %]+ = )?)(?=\w+(?:\(| [{:]))", r"\1mlg_tensor.", text, flags=re.MULTILINE)
    return fence("mlir", text) + "\n" + fence("output", printed(run(text)))


def run(text):
    return mlgraph.from_module(parse_module(text), "reference").main()


def printed(result):
    return "\n".join(map(printed, result)) if isinstance(result, tuple) else str(result)


def function_table():
    takes = {"any": "any type", "number": "integers, floats", "float": "floats", "bits": "`bool`, integers"}
    takes["integer"] = "integers"

    def gives(row):
        types = dict.fromkeys(f"`{row.result_dtype(dtype)}`" for dtype in DTYPES if row.accepts(dtype))
        return " or ".join(types) if row.gives else "the same"

    rows = [
        [f"`{row.name}`", str(row.arity), f"`{row.only}`" if row.only else takes[row.domain], gives(row)]
        for row in FUNCTIONS.values()
    ]
    return table(["function", "operands", "takes", "gives"], rows)


# The passes, the grammar and the limits


def passes_page():
    order = [
        [f"`{stage}`", ", ".join(f"`{each.name}`" for each in group)] for stage, group in PIPELINE.items()
    ]
    parts = [
        "Each [stage](ir.md#stages) is made from the one before by these passes, in order.\n"
        "`mlgraph opt -p` and `xdsl-opt -p` take their names.",
        table(["stage", "passes"], order),
        f"## {Advance.name}",
        documentation(Advance),
    ]
    for name, kind in PASSES.items():
        stages = " or ".join(f"`{stage}`" for stage in kind.accepts)
        after = f"the `{kind.completes}` stage" if kind.completes else "the same stage"
        rules = [f"It takes a module of the {stages} stage.", f"It leaves a valid module of {after}."]
        switches = ({name: "the whole pass"} if kind.optional else {}) | kind.switches
        rows = [[f"`{switch}`", meaning] for switch, meaning in switches.items()]
        parts += [
            f"## {name}",
            documentation(kind),
            numbered(rules),
            rows and table(["`--disable`", "turns off"], rows),
        ]
    return page("The passes", *parts)


def grammar_page():
    grammar = (ROOT / "mlgraph/frontend/syntax/grammar.lark").read_text(encoding="utf-8")
    about = (
        "This is the parser's own grammar, in Lark's notation. [Text](language.md#text) says where a\n"
        "statement ends, and where a word is a keyword."
    )
    return page("The grammar", about, fence("lark", grammar))


def limits_page():
    rows = [[f"{value:,}", LIMITS[name]] for name, value in vars(limits).items() if name.isupper()]
    about = "A program that passes one of these gets a `CompileError` at the line that does so."
    return page("Limits", about, table(["at most", "of what"], rows))


def pages():
    """The text of each page, by its path."""
    texts = {f"dialects/{dialect.name}": dialect_page(dialect) for dialect in DIALECTS}
    texts |= {
        "library": library_page(),
        "passes": passes_page(),
        "grammar": grammar_page(),
        "limits": limits_page(),
    }
    return {ROOT / f"spec/{name}.md": text for name, text in texts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
