import mpmath
import numpy as np
import scipy.linalg
from op_rows import FLOATS, NUMBERS, SAME, TOTAL, op, summing

GRAM = "x.T @ x / 16 + diag(arange(1, 4, dtype=x.dtype))"  # well conditioned, with distinct eigenvalues
DOMINANT = "tanh(x) + 4 * eye(3, dtype=x.dtype)[::-1]"  # well conditioned, once its rows are exchanged


def factoring(expression, *inputs):
    return summing(expression, *inputs, types=FLOATS, finite=True)


TABLE = {
    "matrices": [
        summing("matmul(x, y)", (2, 3), (3,), result=SAME),
        summing("dot(x, y)", (2, 3), (2, 3, 2), result=SAME),
        summing("tensordot(x, y, [[2, 0], [0, 1]])", (2, 3, 4), (4, 2), result=SAME),
        summing("kron(x, y)", (2,), (2, 3), result=SAME),
        summing("cross(x, y, axisa=0)", (3, 2), (3,), result=SAME, types=NUMBERS),
        summing("trace(x, 1)", (3, 4, 2), result=TOTAL),
        op("diag(x, -1)", (3,)),
        op("diag(x, 1)", (3, 4)),
        summing("norm(x)", (2, 3, 2)),
        summing("norm(x, 3, 0, True)", (4, 2), finite=True),
        summing("norm(x, inf, (2, 0))", (2, 3, 2)),
    ],
    "linalg": [
        factoring(f"cholesky({GRAM})", (4, 3)),
        factoring(f"cho_solve(cholesky({GRAM}), y)", (4, 3), (3,)),
        factoring("solve_triangular(tanh(x) + 3 * eye(3, dtype=x.dtype), y, trans=1)", (3, 3), (3, 2)),
        factoring(f"solve({DOMINANT}, y)", (3, 3), (2, 3, 1)),
        factoring(f"inv({DOMINANT})", (3, 3)),
        factoring(f"det({DOMINANT})", (3, 3)),
        factoring(f"slogdet({DOMINANT})[1]", (3, 3)),
        factoring("lstsq(tanh(x) + 3 * eye(3, 2, dtype=x.dtype), y)", (3, 2), (3,)),
        factoring(f"qr(({DOMINANT})[:, 1:])[0]", (3, 3)),
        factoring(f"abs(eigh({GRAM})[1])", (4, 3)),
        factoring("svd(x)[1]", (2, 3)),
        factoring("expm(x)", (2, 2)),
    ],
}

MEANINGS = {
    **{
        name: getattr(np.linalg, name)
        for name in ("cholesky", "solve", "inv", "det", "slogdet", "qr", "eigh")
    },
    "norm": np.linalg.norm,
    "svd": np.linalg.svd,
    "lstsq": lambda a, b: np.linalg.lstsq(a, b)[0],
    "cho_solve": lambda factor, b: scipy.linalg.cho_solve((factor, True), b),
    "solve_triangular": scipy.linalg.solve_triangular,
    "expm": lambda a: np.array(
        mpmath.expm(mpmath.matrix(a.tolist())).tolist(), float
    ),  # SciPy's loses digits
}

TESTED_ELSEWHERE = {}
