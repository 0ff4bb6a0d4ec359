"""Tensors, compile-time values and lists, and how their types mix."""

import numpy as np
from snippets import check_all, each_of, plain, refused, run


def test_result_types():
    cases = {
        "1": "int64", "1.5": "float32", "True": "bool", "zeros([1])": "float32", "eye(1)": "float32",
        "arange(2)": "int64", "arange(2.0)": "float32", "array([1, 2.0])": "float32", "array([])": "float32",
        "byte + 1": "uint8", "byte * 1.5": "float32", "byte + small": "int32", "small + i": "int64",
        "flag + small": "int8", "flag + 1": "int64", "flag * 0.5": "float32", "i * x": "float32",
        "x + wide": "float64", "wide * 0.1": "float64", "wide + [1, 2.5]": "float64", "small + [1]": "int8",
        "i / i": "float32", "mean(i)": "float32", "exp(i)": "float32", "sum(byte)": "int64",
        "sum(flag)": "int64", "max(byte)": "uint8", "where(flag, small, 0)": "int8",
        "where(flag, 1, 0.5)": "float32", "concatenate([byte[None], [1]])": "uint8",
        "stack([byte, small])": "int32", "x @ arange(3)": "float32", "argmax(x)": "int64",
        "small * (2 if flag else 3)": "int8", "small * array(2)": "int64",
    }  # fmt: skip
    names = "byte, small, flag, wide = array(1, u8), array(1, i8), i > 0, array(1, f64)"
    results = run(f"{names}; return {', '.join(cases)}")
    assert dict(zip(cases, (each.dtype.name for each in results))) == cases


def test_numbers_keep_their_precision_until_they_meet_a_tensor():
    results = run(
        "one = array(1, f64); return one * 0.1, one * sqrt(2), one * [0.1], cast(pi, f64), i * 2 ** 62"
    )
    assert plain(results) == [0.1, 2**0.5, [0.1], np.pi, 2**62]


@each_of(
    {
        "return len(zeros([min(len(x), 16), prod(x.shape) // 2, ceil(sqrt(5)), floor(log2(8))]).shape)": 4,
        "return x.shape, x.ndim, x.size, x.dtype == f32, x.dtype, "
        "x[None].T.shape": [[3], 1, 3, True, "f32", [3, 1]],
        "return x.shape == (3,), (1, 2) + [3], ()": [True, [1, 2, 3], []],
        "r = record(w=1, b=[2, x]); w, b = r; return r.w, r[1][0], len(r), w, r.b[1][0]": [1, 2, 2, 1, 1],
        "r = record(w=1); s = r; r.w += 1; return r.w, s.w": [2, 1],
        "a = [1, [2, 3]]; b = a; a[1][0] = 5; a[:1] = [7]; return a, b": [[7, [5, 3]], [1, [2, 3]]],
        "return leaves([1, [record(a=2, b=[3])], []]), leaves(4)": [[1, 2, 3], [4]],
        "return enumerate(['a', None], 1), zip(range(5), x)[2], "
        "[v for v in x][0]": [[[1, "a"], [2, None]], [2, 3], 1],
        "n = 7; return [n for n in range(2)], n": [[0, 1], 7],
        "return [[1, 2], [3, 4]][i], [[1, 2], [3, 4]][0, 1], [1, 2] @ eye(2), "
        "sum([[1], [2]], 0)": [[3, 4], 2, [1, 2], [3]],
        "const C = record(n=2, t=arange(2), f=exp, d=i8, s=[None, 'a'])"
        "§return C.f(C.n - 2) + C.t, C.d": [[1, 2], "i8"],
        "const T = f64\nstate w: T[2]§return w.dtype": "f64",
        "return zeros([0, 2]).shape, sum(zeros([2, 0]), 1)": [[0, 2], [0, 0]],
    }
)  # fmt: skip
def test_compile_time_values(snippet, expected):
    assert plain(run(snippet)) == expected


def test_reductions_take_numpys_keywords(device):
    check_all(
        {
            "return sum(x, where=x > 1, initial=10), prod(x, where=x != 2), mean(x, where=x < 3)": [
                15,
                3,
                1.5,
            ],
            "return max(x, initial=7), min(x, where=x > 1, initial=inf), max(x[:0], initial=-1)": [7, 2, -1],
            "return var(x, correction=1), var(1700000000 + 2 * arange(4))": [1, 5],
            "return einsum('i,i', x, x, optimize=True), ones_like(x, shape=[1])": [14, [1]],
        },
        device,
    )


def test_nothing_aliases(device):
    check_all(
        {
            "y = x; y[0] = 9; return x, y": [[1, 2, 3], [9, 2, 3]],
            "y = x; y += 1; x[i] *= 5; return x, y": [[1, 10, 3], [2, 3, 4]],
            "y = x[:2]; x[0] = 9; return y": [1, 2],
            "x[1:] = x[:-1]; return x": [1, 1, 2],
            "x[:] = x[::-1]; return x": [3, 2, 1],
            "x[0], x[2] = x[2], x[0]; return x": [3, 2, 1],
            "items = [x, x]; items[0][i] = 0; return items": [[1, 0, 3], [1, 2, 3]],
        },
        device,
    )


@each_of(
    {
        "return x + ones([2])": "f32[3] and f32[2] do not broadcast",
        "return exp([x, x])": "list of tensors ... stack",
        "return array([[1], [2, 3]])": "rows of this list differ",
        "y = arange(3); y[0] = 0.5": "cannot store f32 ... cast(x, i64)",
        "x[:2] = x": "cannot store f32[3]",
        "return zeros([1], u8) + 300": "300 does not fit in u8",
        "return 2 ** 63 + i": "does not fit in i64",
        "return 1 / 0": "division by zero",
        "return 'a' + 1": "cannot apply '+'",
        "return x == None": "is None",
        "return x > 1 & x < 3": "bitwise ... (a < b) & (b < c)",
        "return 0 < x < 3": "must be a scalar ... (0 < x) & (x < 1)",
        "return x > 0 and x < 3": "must be a scalar ... '&'",
        "return not x": "'~'",
        "return max(x, 0)": "maximum",
        "return min(x, x)": "minimum",
        "return max(x[:0])": "empty axis",
        "return sum(x, 1)": "axis 1 does not exist",
        "return sum(x, dim=0)": "'dim' ... axis=None",
        "return softmax(x, dim=0)": "did you mean 'axis'",
        "return var(x, axis=(0, 0))": "in var: an axis is named twice",
        "return zeros(2, 3)": "zeros([2, 3])",
        "return zeros([4 / 2])": "must be an integer ... '//'",
        "return zeros([i])": "known at compile time",
        "return zeros([-1])": "cannot be negative",
        "return f32(x)": "cast(x, f32)",
        "return f32[2]": "a type is not a value",
        "return reshape(x, [2, -1])": "cannot reshape f32[3] to [2, -1]",
        "return stack([x, x[1:]])": "cannot stack f32[3] and f32[2]",
        "return split(x, 2)": "equal parts",
        "return einsum('ij', x)": "rank 1",
        "return conv2d(ones([1, 2, 3, 3]), ones([1, 3, 1, 1]))": "channels",
        "return max_pool2d(ones([1, 2, 2]), 3)": "does not fit",
        "a, b = x": "cannot unpack f32[3] into 2 names",
        "a, b = 1": "cannot unpack 1",
        "return x.shape[1]": "out of range for a list of 1",
        "return record(weight=1).wieght": "did you mean 'weight'",
        "return record(w=1)['w']": "write '.w'",
        "return len(i)": "no length",
    }
)
def test_mistakes(snippet, expected):
    refused(snippet, expected)
