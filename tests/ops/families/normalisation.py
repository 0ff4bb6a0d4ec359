import numpy as np
from op_rows import FLOATS, summing


def by_channel(x, vector, default):
    return default if vector is None else vector.reshape(-1, *[1] * (x.ndim - 2))


def batch_norm(x, mean, variance, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5):
    if training:
        axes = (0, *range(2, x.ndim))
        mean, variance = x.mean(axes), x.var(axes)
    y = (x - by_channel(x, mean, 0)) / np.sqrt(by_channel(x, variance, 1) + eps)
    return y * by_channel(x, weight, 1) + by_channel(x, bias, 0)


def group_norm(x, groups, weight=None, bias=None, eps=1e-5):
    rows = x.reshape(len(x), groups, -1)
    y = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + eps)
    return y.reshape(x.shape) * by_channel(x, weight, 1) + by_channel(x, bias, 0)


TABLE = {
    "normalisation": [
        summing("batch_norm(x, None, None, y, z, True)", (3, 2, 2, 3), (2,), (2,), types=FLOATS, finite=True),
        summing("batch_norm(x, None, None, training=True, eps=0.5)", (5, 3), finite=True),
        summing("batch_norm(x, y, z * z + 1)", (2, 3, 4), (3,), (3,), types=FLOATS, finite=True),
        summing("group_norm(x, 2, y, z)", (2, 4, 3), (4,), (4,), types=FLOATS, finite=True),
    ]
}

MEANINGS = {"batch_norm": batch_norm, "group_norm": group_norm}

TESTED_ELSEWHERE = {}
