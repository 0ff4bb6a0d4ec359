"""Parameters, sizes, results, specialisation, imports and consts."""

import re

import numpy as np
import pytest
from snippets import ARGUMENTS, each_of, plain, program_of, refused, run

import mlgraph


@each_of(
    {
        "graph f(a, b=2, c=3) { return a, b, c }§return f(1, c=5), f(b=0, a=7)": [[1, 2, 5], [7, 0, 3]],
        "graph f(a: f32[N, M]) -> f32[M, 2 * N] { return ones([M, 2 * N]) }§return f([[1, 2]]).shape": [2, 2],
        "graph f(a: f32[N + 1], b: f32[N]) { return N }§return f(x, x[1:])": 2,
        "graph f(a: f64, b: f32[1]) { return a.dtype, b.dtype }§return f(i, [1])": ["f64", "f32"],
        "graph f() -> (f64, i32[N]) { return 0.1, [1] }§return f()": [0.1, [1]],
        "graph f(a: f32[N] = None) { return 0 if a is None else N }§return f(), f(x), f(None)": [0, 3, 0],
        "graph twice(f, a) { return f(f(a)) }\ngraph g(a) { return a + 1 }"
        "§return twice(g, i), twice(square, 3)": [3, 81],
        "graph pick(name) { return sum if name == 'sum' else max }"
        "§return pick('sum')(x), pick('')(x)": [6, 3],
        "graph size(n) { return 2 * n }§return zeros([size(2)]).shape": [4],
        "graph fact(n) { return 1 if n == 0 else n * fact(n - 1) }§return fact(20)": 2432902008176640000,
        "graph total(a) { return a[0] if len(a) == 1 else total(a[1:]) + a[0] }§return total(x)": 6,
        "graph f(a) { a[0] = 9; return a }§return f(x)[0], x[0]": [9, 1],
        "graph f(a) { return 1 / (x0() * a) }\ngraph x0() { return array(1.0) }"
        "§return f(0.0), f(-0.0)": [np.inf, -np.inf],
        "graph f(a) { return array(a).dtype }§return f(1), f(1.0), f(True)": ["i64", "f32", "bool"],
        "graph nothing() { }§return nothing() is None": True,
    }
)  # fmt: skip
def test_calls(snippet, expected):
    assert plain(run(snippet)) == expected


@each_of(
    {
        "graph f(a) { }§f(1, 2)": "takes 1 argument, not 2",
        "graph f(a) { }§f()": "needs an argument for 'a'",
        "graph f(a) { }§f(1, a=1)": "given twice",
        "graph f(rate) { }§f(rat=1)": "did you mean 'rate'",
        "graph f(a: f32[2]) { }§f(x)": "'a' of f must be f32[2], but it is f32[3]",
        "const N = 2\ngraph f(a: f32[N]) { }§f(x)": "must be f32[2]",
        "graph f(a: f32[N], b: f32[N]) { }§f(x, x[1:])": "'b' of f must be f32[3]",
        "graph f(a: f32) { }§f(x)": "must be f32, but it is f32[3]",
        "graph f(a: i32[N]) { }§f(x)": "cast(x, i32)",
        "graph f(a: f32[N + 1]) { }  #!§f(x)": "'N' is not defined",
        "graph f(n: i64) { return zeros([n]) }  #!§f(2)": "compile time ... leave out the type",
        "graph f(a) -> f32 {\n return a  #!\n}§f(x)": "the result of f must be f32",
        "graph f(a) -> f64[3] {\n return a  #!\n}§f(x)": "must be f64[3], but it is f32[3]",
        "graph f(a) -> (f32, f32) {\n return 1  #!\n}§f(x)": "must return 2 values",
        "graph f(n) {\n if n > 0 { f(n - 1) }  #!\n}§f(i)": "recursion must end at compile time",
        "graph f() { return x }  #!§f()": "'x' is not defined",
        "const N = 1": "top of the file",
        "return x(1)": "cannot call f32[3]",
        "return exp": "cannot return the function exp",
    }
)
def test_mistakes(snippet, expected):
    refused(snippet, expected)


def test_a_graph_is_specialised_once_for_each_set_of_types_and_constants():
    snippet = """
        state p = 1.0; state q = 2.0
        graph f(a, k) { return a * k }
        §return f(x, 2), f(x + 1, 2), f(x, 3), f(i, 2), f(p, 2), f(q, 2)"""
    text = mlgraph.loads(program_of(snippet), "reference").main.emit("tensor", *ARGUMENTS)
    assert len(re.findall(r"mlg_tensor\.func\b", text)) == 1 + 4


def test_a_misspelt_const_in_a_shape_gets_a_warning():
    with pytest.warns(UserWarning, match="<string>:2:16: 'WIDHT' is not a const.*'WIDTH'"):
        mlgraph.loads("const WIDTH = 3\ngraph f(a: f32[WIDHT, B]) { }", "reference")


def test_consts_can_be_set_from_outside():
    snippet = (
        "const N = 1; const M = N + 1; const T = f32; const W = 0; graph array() { }§return M, T, W.dtype, W"
    )
    results = run(snippet, consts={"N": np.int32(4), "T": "i8", "W": np.float64([0.1])})
    assert plain(results) == [5, "i8", "f64", [0.1]]
    with pytest.raises(mlgraph.InputError, match="did you mean 'N'"):
        run(snippet, consts={"n": 1})


@pytest.fixture
def load_files(tmp_path):
    def load(files, **options):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text, encoding="utf-8")
        return mlgraph.load(tmp_path / "main.mlg", "reference", **options)

    return load


def test_a_file_is_loaded_once_and_named_after_its_stem(load_files):
    files = {
        "main.mlg": """
            import "parts/layers.mlg" as nn
            import "parts/other.mlg" as other
            const N = 100
            graph main() { nn.bump(); other.bump(); sgd(nn.w, 1, 1, momentum=0.5); return nn.w, nn.N }""",
        "parts/layers.mlg": "const N = 1\nstate w = 0.0\ngraph bump() { w := w + N }",
        "parts/other.mlg": """
            import "../parts/layers.mlg" as again
            import "../main.mlg" as top
            graph bump() { again.w := again.w + top.N }""",
    }
    model = load_files(files, consts={"layers.N": 5})
    assert plain(model.main()) == [104, 5]
    assert list(model.state) == ["layers.w", "layers.w.velocity"]


@pytest.mark.parametrize(
    ("main", "message"),
    [
        ('import "absent.mlg" as a', "main.mlg:1:8: error: cannot import absent.mlg"),
        ('import "bad.mlg" as a', r"bad.mlg:2:11: error: 'nope' is not defined\n +const A = nope"),
        ('import "good.mlg" as a; const B = a.widht', "does not define 'widht'(.|\n)*'width'"),
        ('import "good.mlg" as a; import "sub/good.mlg" as b', "named like those of"),
    ],
)
def test_mistakes_in_imports(load_files, main, message):
    files = {
        "main.mlg": main,
        "bad.mlg": "\nconst A = nope",
        "good.mlg": "const width = 1",
        "sub/good.mlg": "",
    }
    with pytest.raises(mlgraph.CompileError, match=message):
        load_files(files)
