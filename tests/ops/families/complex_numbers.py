"""The rows take and give real tensors. language/test_complex.py has the complex ones."""

from op_rows import F32, F64, FLOATS, PART, op, summing, unary

PAIR = (19, 1), (19,)

TABLE = {
    "complex": [
        op("real(x)", (37,), numpy="x"),
        op("conj(x)", (37,), numpy="x"),
        unary("angle(x)", types=FLOATS),
        op("real(complex(x, y)) + imag(conj(complex(x, y)))", *PAIR, result=PART, numpy="x - y"),
        op(
            "angle(complex(x, y), deg=True)", *PAIR, result=PART, types=FLOATS, numpy="degrees(arctan2(y, x))"
        ),
        op("imag(cast(complex(x, y), c64))", *PAIR, result=F32, numpy="broadcast_to(y, (19, 19))"),
        op("real(cast(x, c128))", (37,), result=F64, numpy="x"),
        summing("imag(complex(x, y) @ (1j + x.T))", (3, 4), (3, 4), result=PART, types=FLOATS, finite=True),
    ]
}

MEANINGS = {"complex": lambda re, im: re + 1j * im}

TESTED_ELSEWHERE = {}
