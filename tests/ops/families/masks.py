from op_rows import BOOL, FLOATS, I64, TOTAL, op, summing

# The rows also run under `vmap`, so each ends in a shape that the data does not decide.
TABLE = {
    "masks": [
        op("count_nonzero(x, 1)", (3, 7), result=I64),
        op("sum(nonzero(x)[1] * 7 + nonzero(x)[0])", (3, 7), result=I64),
        op("sum(where(x > 0)[0])", (9,), result=I64),
        op("sum(cumsum(flatnonzero(x > 0)))", (3, 4), result=I64),
        op("sum(argwhere(x > 0), 0)", (2, 3, 4), result=I64),
        summing("sum(x[y > 0], 0)", (5, 3), (5,), result=TOTAL),
        summing("sum(x[x > 0])", (3, 7), result=TOTAL),
        summing("sum(compress(y > 0, x, 1), 1)", (3, 5), (4,), result=TOTAL),
        op("any(x[:, y > 0] > 1, 1)", (3, 4), (4,), result=BOOL),
        op("sum(cumsum(unique(x, return_counts=True)[1]))", (3, 7), result=I64),
        summing("sum(unique(x))", (9,), types=FLOATS, finite=True),
    ]
}

MEANINGS = {}

TESTED_ELSEWHERE = {}
