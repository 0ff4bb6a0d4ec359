"""`return` inside run-time branches: the results, and code that grows as the text does."""

import itertools

import numpy as np
import pytest
from snippets import check_all, each_of, plain, refused, run

import mlgraph

STATES = "state n = 0\nstate w = 2.0\n"
GUARD = "if k > {0} {{ if x[0] > {0} {{ return x * {0} }} }}"


def repeated(guard, count):
    return "\n".join(map(guard.format, range(count)))


PROGRAMS = {
    "nested": lambda n: f"{repeated(GUARD, n)}\nreturn x",
    "unrolled": lambda n: f"unroll for j in range({n}) {{ {GUARD.format('j')} }}\nreturn x",
    "pinned": lambda n: repeated(f"on cpu {{{{ {GUARD} }}}}", n) + "\nreturn x",
    "with else": lambda n: (
        repeated("if k > {0} {{ if x[0] > {0} {{ return x }} }} else {{ x = x + 1 }}", n) + "\nreturn x"
    ),
    "counting": lambda n: (
        "c = 0\n" + repeated("if k > {0} {{ c += 1; if x[0] > c {{ return x }} }}", n) + "\nreturn c * x"
    ),
    "temporary": lambda n: (
        repeated("if k > {0} {{ t = x[0]; if t > {0} {{ return x }} }} else {{ t = x }}", n) + "\nreturn x"
    ),
    "updating": lambda n: (
        repeated("if k > {0} {{ n := n + 1; if x[0] > {0} {{ return n }} }}", n) + "\nreturn -n"
    ),
    "not compiled": lambda n: (
        repeated("if k > {0} {{ if len(x) == 9 {{ return x }}; x = x + 1 }}", n) + "\nreturn x"
    ),
}


def size(body):
    text = f"{STATES}graph main(x: f32[2], k: i64) {{\n{body}\n}}"
    return len(mlgraph.loads(text, "reference").main.emit("tensor").splitlines())


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_code_grows_as_the_text_does(name):
    assert size(PROGRAMS[name](24)) < 3.5 * size(PROGRAMS[name](8))


def test_a_number_keeps_only_so_many_paths_apart_at_any_depth():
    body = repeated("if k > {0} {{ if x[0] > {0} {{ c += 1; if x[1] > c {{ return x }} }}", 9) + "}" * 9
    assert size(f"c = 0; {body}; return c * x") < 16 * size(f"c = k; {body}; return c * x")


def test_every_path_gives_its_own_result_state_and_gradient(loads):
    model = loads(f"""{STATES}
        graph guarded(x, k) {{
            unroll for j in range(3) {{
                if k > j {{ n := n + 1; x = x * w; if x > 10 {{ return j * x }} }}
            }}
            return -x
        }}
        graph main(x: f32, k: i64) {{ n := 0; y = guarded(x, k); return y, n, grad(y, w) }}""")

    def expected(x, k):
        for j in range(k):
            if (x := 2 * x) > 10:
                return [j * x, j + 1, j * x * (j + 1) / 2]
        return [-x, k, -x * k / 2]

    for x, k in itertools.product([1, 2, 3, 6], range(4)):
        assert plain(model.main(x, k)) == expected(x, k)


def test_guards_do_not_count_as_nesting():
    guards = "if k == {0} {{ return x + {0} }}\n" + GUARD
    model = mlgraph.loads(f"graph main(x, k) {{\n{repeated(guards, 150)}\nreturn -x }}", "reference")
    assert plain(model.main(np.float32([-1]), np.array(149))) == [148]
    assert plain(model.main(np.float32([-1]), np.array(150))) == [1]


def test_locals_pass_through_merged_paths(device):
    check_all(
        {
            "if i > 0 { if i > 5 { return 0 }; y = [x, 2] } else { y = [-x, 3] }; return y[0][0] * y[1]": 2,
            "if i > 0 { y = 2 * x; if i > 5 { return x }; if i > 6 { if i > 7 { return y } } } "
            "else { return x }; return y": [2, 4, 6],
            "t = 0; if i > 5 { t += x; if i > 6 { return 0 } }; return sum(t + 1)": 1,
            "if i > 0 { if i < 5 { return record(a=1, b=x) } }; return record(a=2, b=-x)": [1, [1, 2, 3]],
        },
        device,
    )


@each_of(
    {
        "n = 1; if i > 0 { n = 2; if i > 5 { return 0 } }; return sum(ones([n]))": 2,
        "n = 1; if i > 0 { n = 2; if i > 5 { return 0 } }; return 2 ** -n": 0.25,
        "n = [1]; if i > 0 { n = [20]; if i > 5 { return 0 } }; return 1.0 * (10 ** n[0] // 10 ** 19)": 10,
        "b = True; if i > 0 { b = False; if i > 5 { return 0 } }; return 1 if b is False else 2": 1,
        "n = 1; for j in [2] { if i > 0 { n = j; if j > 5 { return 0 } } }; return sum(ones([n]))": 2,
        "if i > 0 { x = x[1:]; if i > 5 { return 0 } }; return sum(x)": 5,
        "f = exp; if i > 0 { f = square; if i > 5 { return x } }; return f(x)": [1, 4, 9],
        "if i > 0 { h = 2 * x; y = sum(h * h); if i > 5 { return x } } else { h = +x; y = sum(h) }\n"
        "return grad(y + sum(h), h)": [5, 9, 13],
    }
)
def test_what_differs_by_path_stays_apart(snippet, expected):
    assert plain(run(snippet)) == expected


@each_of(
    {
        "if i { if i > 1 { return x } }\nreturn sofmax(x)": "softmax",
        "if i { if i > 1 { return x } }": "None on the other",
        "if i { y = 1; if i > 1 { return 0 } }\nreturn y": "'y' is not defined",
    }
)
def test_mistakes(snippet, expected):
    refused(snippet, expected)
