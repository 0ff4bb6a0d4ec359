import numpy as np
from op_rows import FLOATS, summing

TABLE = {
    "attention": [
        summing(
            "attention(x, y, z, causal=True)",
            (4, 3, 2),
            (2, 5, 2),
            (2, 5, 3),
            types=FLOATS,
            finite=True,
            rounds_twice=True,
        ),
        summing(
            "attention(x, y, y, z, scale=0.5)",
            (3, 2),
            (5, 2),
            (3, 5),
            types=FLOATS,
            finite=True,
            rounds_twice=True,
        ),
    ]
}


def attention(q, k, v, mask=None, causal=False, scale=None):
    if min(q.ndim, k.ndim) > 2:
        k, v = (each.repeat(q.shape[-3] // each.shape[-3], -3) for each in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:]), scores, -np.inf)
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores - np.where(top == -np.inf, 0, top))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1) @ v


MEANINGS = {"attention": attention}

TESTED_ELSEWHERE = {}
