"""What the library's functions mean where NumPy lacks them or differs, written as directly as possible."""

import ast
from functools import partial

import ml_dtypes
import numpy as np
import scipy.special
from families import FAMILIES

from mlgraph.core.elements import NUMPY_TYPES, widened


def cast(x, dtype):
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    numbers = [0 if each != each else int(min(max(each, low), high)) for each in x.ravel().tolist()]
    return np.array(numbers, dtype).reshape(x.shape)


def power(x, y):
    if x.dtype.kind == "f":
        return np.power(x, y)

    def exact(base, exponent):
        return pow(base, exponent, 2**64) if exponent >= 0 or abs(base) == 1 else 0

    return np.frompyfunc(exact, 2, 1)(x, y).astype(np.uint64).astype(x.dtype)


def popcount(x):
    counts = [(each % 2 ** (8 * x.itemsize)).bit_count() for each in x.ravel().tolist()]
    return np.reshape(counts, x.shape)


def log_softmax(x, axis=-1):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def cross_entropy(logits, labels, ignore_index=-100, label_smoothing=0, reduction="mean"):
    logs = log_softmax(logits)
    if labels.dtype.kind == "f":
        return -(labels * logs).sum(-1).mean()
    losses = -np.take_along_axis(logs, labels[..., None], -1)[..., 0]
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * logs.mean(-1)
    counted = labels != ignore_index
    return losses[counted].mean() if reduction == "mean" else np.where(counted, losses, 0)


def sparse(indices, values, shape):
    dense = np.zeros(shape, values.dtype)
    np.add.at(dense, tuple(np.transpose(indices)), values)
    return dense


def clip_by_norm(grads, limit):
    norm = np.sqrt(sum((each**2).sum() for each in grads))
    return [each * min(1, limit / norm) for each in grads] if norm else grads


def convolution(rank, x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    if x.ndim == rank + 1:
        return convolution(rank, x[None], weight, bias, stride, padding, dilation, groups)[0]
    outputs, channels, *taps = weight.shape
    stride, dilation = np.broadcast_to(stride, rank), np.broadcast_to(dilation, rank)
    spans = (np.array(taps) - 1) * dilation
    widths = (
        zip(spans // 2, spans - spans // 2)
        if padding == "same"
        else zip(*[np.broadcast_to(padding, rank)] * 2)
    )
    x = np.pad(x, [(0, 0), (0, 0), *widths])
    result = np.zeros((len(x), outputs, *((x.shape[2:] - spans - 1) // stride + 1)), x.dtype)
    for output, *position in np.ndindex(result.shape[1:]):
        first = output // (outputs // groups) * channels
        window = map(slice, position * stride, position * stride + spans + 1, dilation)
        terms = x[:, first : first + channels, *window] * weight[output]
        result[:, output, *position] = terms.sum(tuple(range(1, x.ndim))).astype(x.dtype)
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


def transposed_convolution(rank, x, weight, bias=None, stride=1, padding=0, extra=0, groups=1, dilation=1):
    stride, padding, extra, dilation = (
        np.broadcast_to(each, rank) for each in (stride, padding, extra, dilation)
    )
    outputs, spans = weight.shape[1], (np.array(weight.shape[2:]) - 1) * dilation
    sizes = (np.array(x.shape[2:]) - 1) * stride + spans + 1 + extra
    result = np.zeros((len(x), groups * outputs, *sizes), x.dtype)
    for image, channel, *position in np.ndindex(x.shape):
        first = channel // (len(weight) // groups) * outputs
        window = map(slice, position * stride, position * stride + spans + 1, dilation)
        result[image, first : first + outputs, *window] += x[image, channel, *position] * weight[channel]
    result = result[..., *map(slice, padding, sizes - padding)]
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


def gelu(x):
    # (1 + tanh(u)) / 2, without the cancellation far below zero.
    return x * scipy.special.expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))


def layer_norm(x, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


MEANINGS = {
    **vars(np),
    **NUMPY_TYPES,
    **{each.__name__: each for each in (cast, power, log_softmax, cross_entropy, sparse, clip_by_norm)},
    **{each.__name__: each for each in (popcount, gelu, layer_norm)},
    **{f"conv{rank}d": partial(convolution, rank) for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": partial(transposed_convolution, rank) for rank in (1, 2, 3)},
    "bitcast": lambda x, dtype: x.view(dtype),
    "argsort": partial(np.argsort, kind="stable"),
    "sort": lambda x, axis=-1: np.sort(x, axis, kind="stable"),
    "erf": scipy.special.erf,
    "logsumexp": scipy.special.logsumexp,
    "one_hot": lambda i, n: i[..., None] == np.arange(n),
    "relu": lambda x: np.where(x <= 0, 0, x),
    "rms_norm": lambda x, weight, eps: x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": scipy.special.expit,
    "softmax": lambda x, axis=-1: np.exp(log_softmax(x, axis)),
    "softplus": lambda x: np.logaddexp(x, 0),
    **{name: function for family in FAMILIES for name, function in family.MEANINGS.items()},
}


def meaning(row, arrays):
    with np.errstate(all="ignore"):
        return np.asarray(eval(row.numpy, MEANINGS, dict(zip("xyz", arrays))))


class _RoundOperands(ast.NodeTransformer):
    def visit_Call(self, node):
        node.args = [_rounded(self.visit(x)) if _computes(x) else x for x in node.args]
        return node

    def visit_BinOp(self, node):
        return ast.BinOp(_rounded(self.visit(node.left)), node.op, _rounded(self.visit(node.right)))


def _computes(node):
    return isinstance(node, ast.Call | ast.BinOp | ast.Subscript)


def _rounded(node):
    return ast.Call(ast.Name("rounded", ast.Load()), [node], [])


def meaning_in_halves(row, arrays, half):
    """Each operation of the row computes in f32 and rounds. The caller rounds the last."""

    def rounded(x):
        return x.astype(half).astype(x.dtype) if getattr(x, "dtype", None) == np.float32 else x

    if row.expression.startswith(("bitcast", "nextafter")):
        return meaning(row, arrays)
    tree = ast.parse(row.numpy, mode="eval")
    if row.numpy == row.expression:  # or else it spells out one operation
        tree = ast.fix_missing_locations(_RoundOperands().visit(tree))
    largest = float(ml_dtypes.finfo(half).max)
    names = {"rounded": rounded, "nan_to_num": partial(np.nan_to_num, posinf=largest, neginf=-largest)}
    with np.errstate(all="ignore"):
        code = compile(tree, "<row>", "eval")
        return np.asarray(eval(code, MEANINGS, names | dict(zip("xyz", map(widened, arrays)))))
