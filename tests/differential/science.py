"""The scientific library's forms, for the generators: each as .mlg text, and as plainer mathematics.

A meaning is analytic and real on the reals, as the finite differences need, so a transform is written as a
product with cosines and an eigenproblem by what it leaves unchanged. `m` is NumPy with SciPy, or PyTorch.
"""

import re
from types import SimpleNamespace

import numpy as np
import scipy.linalg
import scipy.special

# Each takes elements between -1 and 1, and keeps their type. A half would leave a complex number as f32.
ELEMENTWISE = {
    "gammaln(2 + x)": lambda m, x: m.gammaln(2 + x),
    "digamma(2 + x)": lambda m, x: m.digamma(2 + x),
    "betaln(2 + x, 3 - x)": lambda m, x: m.gammaln(2 + x) + m.gammaln(3 - x) - float(np.log(24)),
    "erfc(x) + log_ndtr(2 * x)": lambda m, x: m.erfc(x) + m.log(m.erfc(-(2**0.5) * x) / 2),
    "ndtri(ndtr(x)) * erfinv(erf(x))": lambda m, x: x * x,
    "gammainc(2, 2 + x)": lambda m, x: 1 - (3 + x) * m.exp(-2 - x),
    "betainc(2, 2, 0.5 + x / 4)": lambda m, x: (0.5 + x / 4) ** 2 * (2 - x / 2),
    "logaddexp(x, -x) * hypot(x, 1)": lambda m, x: m.log(m.exp(x) + m.exp(-x)) * m.sqrt(x * x + 1),
    "arctan(sinh(x)) + arcsinh(cosh(x))": lambda m, x: m.arctan(m.sinh(x)) + m.arcsinh(m.cosh(x)),
    "cast(imag(exp(1j * x) / complex(2, x)), x.dtype)": lambda m, x: (
        (2 * m.sin(x) - x * m.cos(x)) / (4 + x * x)
    ),
    "silu(3 * x) + gelu(3 * x, 'none')": lambda m, x: (
        3 * x / (1 + m.exp(-3 * x)) + 1.5 * x * m.erfc(-3 * x / 2**0.5)
    ),
    "cast(angle(complex(2, x)) * abs(x + 1j), x.dtype)": lambda m, x: m.arctan(x / 2) * m.sqrt(x * x + 1),
}


def _waves(m, x, wave):
    steps = np.arange(x.shape[-1])
    return x @ m.constant(wave(2 * np.pi * np.outer(steps, steps) / len(steps)) / len(steps))


def _banded(m, x, *diagonals):
    return x @ m.constant(sum(each * np.eye(x.shape[-1], k=k) for k, each in enumerate(diagonals, -1)))


def _smoothed_loss(m, x, labels):
    """The cross-entropy of each row with these labels, smoothed by a quarter."""
    logs = x - m.log(m.exp(x).sum(-1)[..., None])
    return -((0.75 * labels + 0.25 / x.shape[-1]) * logs).sum(-1)


# Along the last axis.
ROWS = {
    "cast(real(fft(x, norm='forward') * (1 + 2j)), x.dtype)": lambda m, x: (
        _waves(m, x, np.cos) + 2 * _waves(m, x, np.sin)
    ),
    "cast(imag(ifft(x * 1j) ** 2), x.dtype)": lambda m, x: -2 * _waves(m, x, np.cos) * _waves(m, x, np.sin),
    "cast(irfft(conj(rfft(x)), x.shape[-1]), x.dtype)": lambda m, x: x[..., -np.arange(x.shape[-1])],
    "diff(x, prepend=0)": lambda m, x: x - x @ m.constant(np.eye(x.shape[-1], k=1)),
    "reshape(conv1d(reshape(x, [-1, 1, x.shape[-1]]), cast([[[1, -2, 3]]], x.dtype), padding=1), x.shape)": (
        lambda m, x: _banded(m, x, 3, -2, 1)
    ),
    "rms_norm(x, eps=0.1)": lambda m, x: x / m.sqrt((x * x).mean(-1)[..., None] + 0.1),
    "cross_entropy(x, zeros(x.shape[:-1], i64), label_smoothing=0.25, reduction='none')": lambda m, x: (
        _smoothed_loss(m, x, m.constant(np.eye(x.shape[-1])[0]))
    ),
    "cross_entropy(x, x * x, label_smoothing=0.25, reduction='none')": lambda m, x: _smoothed_loss(
        m, x, x * x
    ),
}


def _cholesky(m, s):
    factor = 0 * s
    for k in range(s.shape[-1]):
        column = s[..., k : k + 1] / m.sqrt(s[..., k : k + 1, k : k + 1])
        factor, s = factor + column * m.constant(np.eye(s.shape[-1])[k]), s - column @ column.mT
    return factor


# `s` is symmetric, with distinct eigenvalues from 1 to 4.
GRAM = "swapaxes(x, -1, -2) @ x / x.shape[-2] / x.shape[-1] ** 2"
GRAM += " + diag(linspace(1, 3, x.shape[-1], dtype=x.dtype))"
MATRICES = {
    "cholesky(s)": _cholesky,
    "solve(tril(s) + s, s)": lambda m, s: m.solve(m.tril(s) + s, s),
    "inv(s) * slogdet(s)[1][..., None, None]": lambda m, s: m.inv(s) * m.log(m.det(s))[..., None, None],
    "det(s / 2)": lambda m, s: m.det(s / 2),
    "cho_solve(cholesky(s), s * s)": lambda m, s: m.solve(s, s * s),
    "solve_triangular(s, s, trans=1)": lambda m, s: m.solve(m.tril(s), s),
    "lstsq(s, s * s)": lambda m, s: m.solve(s, s * s),
    "expm(-2 * s)": lambda m, s: m.expm(-2 * s),
    "qr(s).Q @ (qr(s).R @ s) / 9": lambda m, s: s @ s / 9,
    "eigh(s)[1] * exp(-eigh(s)[0][..., None, :]) @ swapaxes(eigh(s)[1], -1, -2)": lambda m, s: m.expm(-s),
    "svd(s).U / svd(s).S[..., None, :] @ svd(s).Vh": lambda m, s: m.inv(s),
}

FORMS = [*ELEMENTWISE, *ROWS, *MATRICES]


def forms_for(shape):
    """The names of those that take a tensor of this shape."""
    families = [ELEMENTWISE, ROWS][: 1 + (bool(shape) and 0 not in shape and shape[-1] <= 300)]
    families += [MATRICES] * 2 * (len(shape) > 1 and 0 not in shape and shape[-1] <= 17)
    return [f"science{FORMS.index(form)}" for family in families for form in family]


def written_out(line):
    def text(match):
        form = FORMS[int(match[1])]
        form = f"(lambda s: {form})({GRAM})" if form in MATRICES else form
        return f"(lambda x: {form})("

    return re.sub(r"\bscience(\d+)\(", text, line)


def _meanings(m):
    def meaning(form):
        def evaluate(given):
            x = m.widened(given)
            if form in MATRICES:
                rows, size = x.shape[-2:]
                x = x.mT @ x / rows / size**2 + m.constant(np.diag(np.linspace(1, 3, size)))
            return m.like((ELEMENTWISE | ROWS | MATRICES)[form](m, x), given)

        return evaluate

    return {f"science{number}": meaning(form) for number, form in enumerate(FORMS)}


def science_in_numpy():
    names = vars(np) | vars(np.linalg) | {"erfc": scipy.special.erfc, "digamma": scipy.special.digamma}
    names |= {"gammaln": scipy.special.loggamma, "expm": scipy.linalg.expm, "constant": np.asarray}
    names["widened"] = lambda x: np.asarray(x, np.result_type(x, np.float64))
    names["like"] = lambda result, x: np.asarray(result, np.asarray(x).dtype)
    return _meanings(SimpleNamespace(**names))


def science_in_torch(torch):
    names = vars(torch) | vars(torch.linalg) | {"gammaln": torch.lgamma, "expm": torch.matrix_exp}
    names |= {"constant": torch.tensor, "widened": torch.Tensor.double, "like": torch.Tensor.type_as}
    return _meanings(SimpleNamespace(**names))
