"""Layout, expressions, source files as editors save them, and what a syntax error says."""

import ast
import codecs
import itertools

import pytest
from snippets import check_error, each_of, plain, refused, run

import mlgraph
from mlgraph.frontend.syntax.nodes import Binary
from mlgraph.frontend.syntax.parser import shared_parser


@each_of(
    {
        "a = 1; b = 2;; return a + b  # comment; return 0": 3,
        "return (1 +  # why\n\n 2), [3,\n 4,\n],": [3, [3, 4]],
        "return 1 + \\\n 2": 3,
        "graph f(\n a,\n b=2,\n)\n{\n if a\n {\n return 1\n }\n else\n {\n return b\n }\n}§return f(0,)": 2,
        '"""What it does."""\nreturn "a#b;" + \'c\'': "a#b;c",
        "θ = 2; 学习率 = 3; скорость = 4; दर = 5; return θ * 学习率 * скорость * दर": 120,
        "\u00e9 = 2; return e\u0301": 2,
        "return 1_000, 0x1F, 0b11, 1., .5, 2E2": [1000, 31, 3, 1.0, 0.5, 200.0],
        "state = 1; graph = 2; kernel = 3; const = 4; ref = 5; on = 6; unroll = 7; sparse = 8\n"
        "state += graph; return state + kernel + const + ref + on + unroll + sparse": 36,
        "graph step(state, on=1) { return state + on }§state = 1; state = step(state, on=2); return state": 3,
        "graph main2() { return A }\nconst A = B + 1\nconst B = 2§return main2()": 3,
        "graph sum(a) { return 7 }\nconst pi = 3§return sum(x), pi, mean(x)": [7, 3, 2],
        "graph f(sparse=None)\n -> bool { return sparse is None }§return f()": True,
        "a = b = 2; [c, (d, e)] = f = 1, [2, 3]; return a + b + c + d + e, len(f)": [10, 2],
        "if i == 0 { return 1 }\nelse\nif i == 1 { return 2 }\nelse\n{ return 3 }": 2,
        "return sum(n * n for n in range(4) if n != 2)": 10,
    }
)
def test_text(snippet, expected):
    assert plain(run(snippet)) == expected


@pytest.mark.parametrize(
    "expression",
    [
        "-2 ** 2, 2 ** -1, 2 ** 3 ** 2, -7 // 2, -7 % 3, 7 / 2, 1 - 2 - 3, 2 * 3 % 4, 2 ** 62 + 1",
        "1 | 2 ^ 3 & 4, ~5 + 1, 1 + 2 == 3 & 3, +-+1, True + True",
        "1 < 2 < 3, 3 > 2 > 2, 1 == 1.0 != 2, not 1 == 2, 1 in [1], 2 not in range(2), 'a' in 'cat'",
        "0 or 2, 1 and 0, None or 'a', 0 and 1 / 0, not [], 1 or 0 and 0",
        "1 if 0 else 2 if 1 else 1 / 0, None is None, 0 is not None",
        "[[a, b] for a in range(3) if a for b in [a, 5]], [a + b for a, b in zip([1, 2], [3, 4])]",
        "[1, 2, 3][::-1], [1, 2, 3][-1], [1] * 2 + [2], 'abc'[1:], range(9)[2::3][1], 'a' < 'b'",
        "min(3, 2), max([1, 2.5]), abs(-3), round(2.5), round(1250, -2), len('ab'), sum([1, 2])",
    ],
)
@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_expressions_mean_what_they_do_in_python(expression):
    assert plain(run(f"return {expression}")) == plain(eval(expression))


def test_any_three_operators_group_as_they_do_in_python():
    def grouped(node):
        if isinstance(node, ast.BinOp | Binary):
            return grouped(node.left), grouped(node.right)
        return node.value

    operators = ["|", "^", "&", "<<", ">>", "+", "-", "*", "/", "//", "%", "@", "**"]
    for three in itertools.product(operators, repeat=3):
        text = "1 {} 2 {} 3 {} 4".format(*three)
        (ours,) = shared_parser().parse(f"const C = {text}", "<string>")
        assert grouped(ours.value) == grouped(ast.parse(text, mode="eval").body), text


def test_the_middle_of_a_chain_is_evaluated_once():
    counter = "state n = 0\ngraph next() { n := n + 1; return n }"
    assert plain(run(f"{counter}§return 0 < next() < 2, n")) == [True, 1]


SOURCE = "# Größe – “half”\nconst N = 2\n\ngraph main() {\n    return N * 21\n}\n"  # noqa: RUF001
SAVED = {
    "utf-8": SOURCE.encode(),
    "bom": codecs.BOM_UTF8 + SOURCE.encode(),
    "crlf": SOURCE.replace("\n", "\r\n").encode(),
    "cr": SOURCE.replace("\n", "\r").encode(),
    "utf-16": SOURCE.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": codecs.BOM_UTF16_BE + SOURCE.encode("utf-16-be"),
    "utf-16 unmarked": SOURCE.encode("utf-16-le"),
    "utf-32": SOURCE.encode("utf-32"),
    "cp1252": SOURCE.encode("cp1252"),
    "no final newline": SOURCE.rstrip().encode(),
    "no-break spaces": SOURCE.replace(" ", "\u00a0").encode(),
    "cp1252 no-break spaces": SOURCE.replace(" ", "\u00a0").encode("cp1252"),
    "zero-width spaces": SOURCE.replace(" ", " \u200b").encode(),
    "tabs": SOURCE.replace("    ", "\t").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_source_as_editors_save_it(tmp_path, form):
    path = tmp_path / "my модель.mlg"
    path.write_bytes(SAVED[form])
    assert mlgraph.load(path, "reference").main() == 42
    with pytest.raises(mlgraph.CompileError) as caught:
        mlgraph.load(path, "reference", consts={"N": None}).main()
    assert caught.value.place.line == 5


@each_of(
    {
        "assert i, “why”": "curly quote",
        "return 2 \u2212 1": "plain hyphen",
        "return 'abc": "never closed",
        "return !i": "'not'",
        "return i ? 1 : 2": "a if condition else b",
        "return 007": "not a valid number",
        "return 2x": "needs its '*'",
        "class = 1": "reserved word",
        "lambda = 0.1": "reserved word ... choose another name",
        "if i { } elif i { }": "else if",
        "break = 1": "reserved word ... another name",
        "while i { continue 2 }": "alone as a statement",
        "while i { } else { }": "only an 'if' has an 'else'",
        "if i: return 1": "braces",
        "if i = 1 { }": "'=='",
        'return {"a": 1}': "no dictionaries",
        "y: f32[3] = x": "type of its value",
        "return zeros(*x.shape)": "no unpacking",
        'assert i, f"{i}"': "no f-strings",
        "return 1 >>> i": "there is no '>>>'",
        "return i && i": "'and'",
        "i++": "+= 1",
        "// why": "starts with '#'",
        "return x // the input": "starts with '#'",
        "y = 1 +  #!\n 2": "run on",
        "y = x\n - 1": "not used ... run on",
        "y = (1 + 2  #!\nreturn y": "'(' is never closed",
        "return f(a=1, 2)": "must come last",
        "kernel inner() -> (y: f32) { }": "belongs at the top",
        "on tpu { }": "not a device",
        "1 = x": "can be assigned to",
        "return x.sum()": "no methods ... sum(x)",
        "return x.astype(f64)": "cast(x, f32)",
        "ys = []; ys.append(x)": "items += [x]",
        "return x.shap": "did you mean 'shape'",
        "return np.exp(x)": "no prefix",
        "return mm(x, x)": "a @ b",
        "return zeros(2, float32)": "f32",
        "weight = 1; return wieght": "'wieght' is not defined ... did you mean 'weight'",
        "return sofmax(x)": "did you mean 'softmax'",
        "return _iota(3)": "not defined",
        "sum = sum(x); return sum(x)": "hides the library's",
    }
)
def test_mistakes_in_a_graph(snippet, expected):
    refused(snippet, expected)


@each_of(
    {
        "def f():  #!\n    return 1": "reserved word ... graph name(parameters)",
        "graph f():  #!\n    return 1": "braces",
        "import numpy as np": "needs no import",
        "N = 3": "const name",
        "const A, B = 1, 2": "one 'const",
        "return 1": "inside a graph",
        "graph f() -> None { }": "leave out",
        "graph f() {  #!\n  if 1 {\n  }\n\n": "'{' is never closed",
        "graph f() { }\n}  #!": "closes no block",
        "const A =": "the end of the file",
        "const A = 1\nstate A = 2  #!": "already declared on line 1",
        "const A = B\nconst B = A  #!": "A -> B -> A",
        "graph f(a, a) { }": "two parameters",
        "graph f(a: int) { }": "not an element type",
    }
)
def test_mistakes_in_a_file(snippet, expected):
    with pytest.raises(mlgraph.CompileError) as caught:
        mlgraph.loads(snippet, "reference")
    check_error(caught.value, snippet, expected)


def test_an_error_shows_the_place_and_the_calls():
    error = refused("graph f(a) {\n  return a @ ones([2])  #!\n}\ngraph g(a) { return f(a) }§g(x)", "differ")
    assert str(error).split("\n") == [
        "<string>:2:12: error: cannot multiply f32[3] by f32[2]: the inner sizes 3 and 2 differ",
        "      return a @ ones([2])  #!",
        "               ^",
        "  in f, called at <string>:4:21",
        "  in g, called at <string>:6:1",
    ]


def test_names_and_comments_never_break_generated_code(device, tmp_path):
    path = tmp_path / 'a "b\\??=.mlg'
    path.write_text(
        """
        state int = 1.0  # */ #error \\
        state threadIdx = record(θ=2.0, __global__=ones([3]))
        graph float(void, 名前) { for blockIdx in range(2) { void = void * 名前 }; return void }
        graph θ(exp, NULL) {
            assert exp[0] > 0, "*/ %s %n \\" \\\\ ??/ θ\\n"
            int := int + threadIdx.θ
            unroll for printf in range(40) { NULL = float(NULL, threadIdx.__global__) }
            return int + exp * NULL
        }""",
        encoding="utf-8",
    )
    model = mlgraph.load(path, device)
    x = run("return x")
    assert plain(model.θ(x, x)) == [4, 7, 12]
    with pytest.raises(mlgraph.RunError) as caught:
        model.θ(-x, x)
    assert '*/ %s %n " \\ ??/ θ\n' in caught.value.message
