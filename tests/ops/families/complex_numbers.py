"""The rows take and give real tensors. language/test_complex.py has the complex ones."""

from op_rows import FLOAT, FLOATS, op, summing, unary

PAIR = (19, 1), (19,)

TABLE = {
    "complex": [
        op("real(x)", (37,), numpy="x"),
        op("conj(x)", (37,), numpy="x"),
        unary("angle(x)", types=FLOATS),
        op("real(complex(x, y)) + imag(conj(complex(x, y)))", *PAIR, result=FLOAT, numpy="x - y"),
        op("angle(complex(x, y), deg=True)", *PAIR, types=FLOATS, numpy="degrees(arctan2(y, x))"),
        summing("imag(complex(x, y) @ (1j + x.T))", (3, 4), (3, 4), types=FLOATS, finite=True),
    ]
}

MEANINGS = {"complex": lambda re, im: re + 1j * im}

TESTED_ELSEWHERE = {"language/test_complex.py": "c64 c128"}
