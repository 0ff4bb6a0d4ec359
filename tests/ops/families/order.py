import numpy as np
from op_rows import FLOAT, FLOATS, I64, Indices, op, summing


def top_k(x, k, axis=-1):
    """By Python's stable sort of each row."""

    def best(row):
        return sorted(
            range(len(row)), key=lambda n: (row[n] != row[n], row[n] == row[n] and row[n]), reverse=True
        )

    positions = np.apply_along_axis(lambda row: np.array(best(row.tolist())[:k], np.int64), axis, x)
    return np.take_along_axis(x, positions, axis), positions


TABLE = {
    "order": [
        op("top_k(x, 3)[0]", (2, 7)),
        op("top_k(x, 2, axis=0)[1]", (11, 2), result=I64),
        op("searchsorted(sort(x), y, 'right')", (6,), (2, 5), result=I64),
        summing("interp(x, [-2, 0, 0.5, 2], y)", (9,), (4,), types=FLOATS, finite=True),
        summing("median(x, 1)", (3, 4), finite=True),
        summing("quantile(x, [0.1, 0.75], 0)", (5, 2), finite=True),
        summing("bincount(y, x, 5)", (9,), Indices((9,), 0, 5), result=FLOAT, types=FLOATS, finite=True),
        op("diff(x, 2, 0)", (5, 2)),
        op("stack(meshgrid(x, y))", (3,), (4,)),
        op("moveaxis(x, [2, 0], [0, 1])", (2, 3, 4)),
    ]
}

MEANINGS = {"top_k": top_k}

TESTED_ELSEWHERE = {
    "ops/test_draws.py": "random_bernoulli random_categorical random_permutation random_exponential"
    " random_gamma random_beta random_poisson"
}
