"""Elementary and special functions. test_accuracy.py and test_special.py hold them to their errors."""

import mpmath
import numpy as np
import scipy.special
from op_rows import FLOAT, FLOATS, SAME, op, unary

TYPES = ("i32", *FLOATS)


def floating(expression, **options):
    return unary(expression, types=TYPES, **options)


def of_two(expression, **options):
    return op(expression, (11, 1), (11,), result=FLOAT, types=TYPES, **options)


TABLE = {
    "elementary": [
        *(floating(f"{name}(x)") for name in ("sinh", "cosh", "arctan", "arcsinh", "exp2", "cbrt")),
        *(floating(f"{name}(x / 4)") for name in ("arcsin", "arccos", "arctanh")),
        floating("arccosh(x / 2 + 1)", positive=True),
        floating("log10(x)", positive=True),
        *(of_two(f"{name}(x, y)") for name in ("hypot", "copysign", "nextafter")),
        unary("nan_to_num(x)", SAME, types=("bool", *TYPES)),
        unary("nan_to_num(x, nan=1, posinf=2, neginf=-3)", SAME, types=FLOATS),
    ],
    "special": [
        *(floating(f"{name}(x)", rounds=True) for name in ("erfc", "ndtr", "log_ndtr", "i0e", "i1e")),
        *(floating(f"{name}(x)", rounds=True) for name in ("gammaln", "digamma")),
        floating("erfinv(x / 4)", rounds=True),
        *(floating(f"{name}(x / 4)", positive=True) for name in ("ndtri", "logit")),
        of_two("logaddexp(x, y)", rounds=True),
        of_two("xlogy(x, y)", positive=True),
    ],
}


def digamma(x):
    """SciPy's loses digits beside the negative poles."""
    rough = float(scipy.special.digamma(x))
    return float(mpmath.digamma(x)) if np.isfinite(rough) else rough


_IN_SCIPY = "erfc erfinv ndtr log_ndtr ndtri gammaln i0e i1e logit xlogy"
MEANINGS = {name: getattr(scipy.special, name) for name in _IN_SCIPY.split()}
MEANINGS["nextafter"] = lambda x, y: np.where(x == y, y, np.nextafter(x, y))  # NumPy's float16 keeps x
MEANINGS["digamma"] = np.vectorize(digamma, otypes=[float])

# Their second derivatives would take the C compiler many seconds.
TESTED_ELSEWHERE = {"ops/test_special.py": "lgamma betaln gammainc gammaincc betainc"}
