from functools import partial
from itertools import product
from math import prod

import numpy as np
from op_rows import FLOATS, op, summing


def pool(rank, combine, x, kernel_size, stride, padding, dilation, ceil_mode):
    """`combine` takes the elements of a window, and its number of places counting the padding."""

    def windows(size, kernel, step, pad, gap):
        room = size + 2 * pad - (kernel - 1) * gap - 1
        for start in range(-pad, room - pad + (step if ceil_mode else 1), step):
            places = [each for each in range(start, start + kernel * gap, gap) if each < size + pad]
            if start < size:
                yield [each for each in places if 0 <= each < size], len(places)

    options = (np.resize(each, rank) for each in (kernel_size, stride or kernel_size, padding, dilation))
    axes = [list(windows(*each)) for each in zip(x.shape[-rank:], *options)]
    lead, pooled = x.shape[:-rank], []
    for window in product(*axes):
        elements = x[(..., *np.ix_(*(places for places, _ in window)))].reshape(*lead, -1)
        pooled.append(combine(elements, prod(count for _, count in window)))
    return np.stack(pooled, -1).reshape(*lead, *map(len, axes))


def max_pool(rank, x, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False):
    return pool(rank, lambda window, _: window.max(-1), x, kernel_size, stride, padding, dilation, ceil_mode)


def avg_pool(rank, x, kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True):
    def average(window, places):
        return window.sum(-1) / places if count_include_pad else window.mean(-1)

    return pool(rank, average, x, kernel_size, stride, padding, 1, ceil_mode)


TABLE = {
    "pooling": [
        op("max_pool2d(x, 2)", (1, 2, 5, 6)),
        op("max_pool2d(x, (3, 2), stride=2, padding=1, dilation=(1, 2), ceil_mode=True)", (2, 6, 5)),
        summing("avg_pool2d(x, 3, 2, 1)", (1, 2, 5, 6)),
        summing("avg_pool2d(x, 3, 2, 1, ceil_mode=True)", (1, 6, 5)),
        summing("avg_pool2d(x, (2, 3), None, 1, count_include_pad=False)", (1, 4, 5)),
        op("max_pool1d(x, 4, 3, 2)", (2, 9), types=FLOATS),
        op("max_pool3d(x, (2, 3, 2), 2, (0, 1, 0))", (1, 2, 4, 5), types=FLOATS),
        summing("avg_pool1d(x, 3, 2, 1)", (1, 2, 6), types=FLOATS),
        summing("avg_pool3d(x, (3, 2, 2), 1)", (1, 4, 2, 3), types=FLOATS),
    ]
}

MEANINGS = {
    f"{each.__name__}{rank}d": partial(each, rank) for each in (max_pool, avg_pool) for rank in (1, 2, 3)
}

TESTED_ELSEWHERE = {}
