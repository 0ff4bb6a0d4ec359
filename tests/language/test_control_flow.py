"""`for`, `while`, `if`, `assert` and `on`."""

import pytest
from snippets import ARGUMENTS, check_all, each_of, plain, program_of, refused, run

import mlgraph


def test_loops(device):
    check_all(
        {
            "t = 0; for k in range(7, 0, -3) { t = 10 * t + k }; return t": 741,
            "t = 0; for k in range(i, 8, 2 * i) { t = 10 * t + k }; return t": 1357,
            "t = 0; for k in range(3, i, -i) { t = 10 * t + k }; return t": 32,
            "t = 5; for k in range(3, i) { t = 0 }; for k in range(0) { t = 0 }; return t": 5,
            "t = 0; for k in range(3) { for j in range(k + 1) { t += x[j] } }; return t": 10,
            "t = 0; for k in range(2) { t += x }; return t": [2, 4, 6],
            "t = 0; for k in range(3) { t = t + 0.5 }; return t": 1.5,
            "t = 0.1; for k in range(2) { t = t * array(2, f64) }; return t": 0.4,
            "p = [0, 0]; for k in range(2) { p = p + x[1:] / 4 }; return p": [1, 1.5],
            "p = [0.0, 0.0]; for k in range(2) { p[k] = x[k] }; return p": [1, 2],
            "p = x[1:]; for k in range(2) { p = [7, 8] }; return p": [7, 8],
            "a = b = 0; for k in range(2) { b += a + x[k]; a += x }; return b": [4, 5, 6],
            "a, b = 0, 1; for k in range(10) { a, b = b, a + b }; return a": 55,
            "r = record(n=0, s=[x]); for k in range(2) { r.n += 1; r.s[0] *= 2 }; return r": [
                2,
                [[4, 8, 12]],
            ],
            "n = 2; for k in range(3) { n = 2 }; t = 0; for k in range(n) { k = k + 5; t += k }; "
            "return t": 11,
            "k = 7; for k in range(3) { }; j = 7; for j in range(i - 1) { }; return k, j": [2, 7],
            "seen = False; for k in range(3) { seen = seen or x[k] == 2 }; return seen": True,
            "top = -inf; for k in range(3) { if -x[k] > top { top = -x[k] } }; return top": -1,
            "t = 0; for k in range(3) { t += [5, 6, 7][k] }; return t": 18,
            "unroll for k in range(1, 3) { x = x[:len(x) - 1] * k }; return x, k": [[2], 2],
            "t = []; for v in x { t += [v * v] }; return t": [1, 4, 9],
            "n = 27 * i; steps = 0\n"
            "while n != 1 { n = 3 * n + 1 if n % 2 else n // 2; steps += 1 }; return steps": 111,
            "k = 0; while k < 3 and x[k] < 9 { k += 1 }; return k": 3,
            "while i < 0 { x = -x }; while False { x = -x }; return x": [1, 2, 3],
        },
        device,
    )


def test_branches(device):
    check_all(
        {
            "if i > 1 { y = 1 } else if i > 0 { y = x } else { y = 3 }; return y": [1, 2, 3],
            "y = 1; if i { y = 2.5 }; return y": 2.5,
            "if len(x) == 3 { y = x } else { y = undefined @ 1 }; return y": [1, 2, 3],
            "if i > 0 { if i > 5 { return 1, x }; x = -x }; return 2, x": [2, [-1, -2, -3]],
            "unroll for k in range(3) { if x[k] > 1 { return k } }; return -1": 1,
            "if i > 5 { y = x[i + 9]; assert False } else { y = 0 }; return y": 0,
            "return x[i + 9] if i > 5 else 0, i > 5 and x[i + 9] > 0, not i": [0, False, False],
            "return 7 * i or x[i + 9], i - 1 or 5, i and 2.5, i > 0 and 'a'": [7, 5, 2.5, True],
            "if i > 0 { t = x; y = 1 } else { t = None; y = 2 }; return y": 1,
            "if x[:1] > 0 { return 1 }; return 0": 1,
            "on cpu { y = x + 1; if i > 0 { return y } }; return -y": [2, 3, 4],
        },
        device,
    )  # fmt: skip


def test_a_range_stays_a_loop_unless_unrolled():
    def text(loop):
        model = mlgraph.loads(program_of(f"{loop} k in range(50) {{ x = tanh(x) }}; return x"), "reference")
        return model.main.emit("tensor", *ARGUMENTS)

    assert (text("for").count("tanh"), text("unroll for").count("tanh")) == (1, 50)
    assert run("for k in range(1) { assert k.dtype == i64 }") is None


@each_of(
    {
        "for k in range(3) { y = k }\nreturn y": "first bound in the run-time loop on line 3",
        "for k in range(3) { }\nreturn k": "ended with it",
        "for k in range(3) { x = x[1:] }": "'x' is f32[3] before this loop, but f32[2] ... unroll for",
        "for k in range(3) { i = i / 2 }": "'i' is i64 before this loop, but f32",
        "ys = []; for k in range(3) { ys += [x] }": "a list of 0 before this loop",
        "for k in range(3) { y = zeros([k]) }": "compile time ... unroll for",
        "for k in range(2) { y = [x, x][k] }": "unroll for",
        "for k in range(2) { x = [exp, tanh][k](x) }": "index into a list ... unroll for",
        "const N = 3§for k in range(2) { N += 1 }": "'N' is a const",
        "const N = 3§for k in range(2) { N = 4 }\nreturn N": "'N' is a const",
        "v = 1; for k in range(2) { x += v; for v in [2] { } }": "rebound by a 'for'",
        "state a = 1; state b = 2§ref p = a; for k in range(2) { ref p = b }\np := 1": "'ref'",
        "unroll for k in range(i) { }": "known at compile time",
        "return [k for k in range(i)]": "only a 'for' statement",
        "return [v for v in x if v > 1]": "known at compile time",
        "for k in range(1.5) { }": "must be an integer",
        "for k in range(0, 3, 0) { }": "cannot be 0",
        "for k in 3 { }": "expected a list",
        "if x > 1 { }": "must be a scalar ... where",
        "while x { }": "must be a scalar",
        "if i { y = 1 }\nreturn y": "only one side of the run-time condition on line 3",
        "if i { y = x } else { y = x[1:] }\nreturn y": "f32[3] on one side and f32[2] on the other",
        "if i { return x }": "None on the other",
        "assert len(x) == 2, 'need two, not', len(x)": "need two, not 3",
        "assert(len(x) == 2, 'need two')": "need two",
        "for k in range(2) { assert len(x) == 2 }": "assertion failed",
        "t = 2; for k in range(3) { t = x[k] > t }": "i64 before this loop, but bool",
        "r = record(a=1, b=2); for k in range(2) { r = record(b=1, a=2) }": "record(a, b) before",
        "return record(a=1) if i else record(b=1)": "record(a) on one side and record(b) on the other",
        "state a = 1; state b = 2§ref p = a; if i { ref p = b }\nreturn p": "names the state b on one side",
        "assert x > 0": "all(...)",
    }
)
def test_mistakes(snippet, expected):
    refused(snippet, expected)


@each_of(
    {
        "for k in range(3) {\n assert x[k] < 3, 'too big'  #!\n}": "too big",
        "graph check(a) { assert(all(a > 1)) }  #!§check(x)": "assertion failed",
        "if i > 0 { assert False, 'reached' }": "reached",
        "for k in range(0, 3, i - 1) { }": "step of a range cannot be 0",
        "return dropout(x, x[2])": "between 0 and 1",
    }
)
def test_failures_at_run_time(device, snippet, expected):
    refused(snippet, expected, mlgraph.RunError, device)


def test_a_pin_opens_no_scope_and_warns_once_without_a_gpu():
    snippet = "on gpu { y = x + 1; on cpu { z = y * y } }; on gpu { z += 1 }; return z"
    with pytest.warns(UserWarning, match="'on gpu' cannot be met") as warnings:
        assert plain(run(snippet, "cpu")) == [5, 10, 17]
    assert len(warnings) == 1
    with pytest.raises(mlgraph.Error, match="on gpu"):
        run(snippet, "cpu", strict_placement=True)
