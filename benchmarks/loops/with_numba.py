"""The same programs as scalar loops in Numba."""

import numpy as np
from numba import njit, prange


@njit(inline="always")
def _hunt(u, v, k):
    return u * (k[0] - k[1] * v), v * (k[2] * u - k[3])


@njit
def _solve(k, steps, h):
    u = v = 1.0
    for _ in range(steps):
        a, p = _hunt(u, v, k)
        b, q = _hunt(u + h / 2 * a, v + h / 2 * p, k)
        c, r = _hunt(u + h / 2 * b, v + h / 2 * q, k)
        d, s = _hunt(u + h * c, v + h * r, k)
        u, v = u + h / 6 * (a + 2 * b + 2 * c + d), v + h / 6 * (p + 2 * q + 2 * r + s)
    return u, v


def orbit(k):
    return np.array(_solve(k, 100_000, 1e-3))


@njit(parallel=True)
def ensemble(k):
    y = np.empty((len(k), 2))
    for i in prange(len(k)):
        y[i, 0], y[i, 1] = _solve(k[i], 500, 1e-2)
    return y


@njit
def garch(r):
    out, variance = np.empty_like(r), 1.0
    for t in range(len(r)):
        out[t] = variance = 0.1 + 0.1 * r[t] * r[t] + 0.8 * variance
    return out


@njit
def tracker(move, seen):
    mean, spread, ahead, half, wide = np.zeros(4), np.eye(4), np.zeros(4), np.eye(4), np.eye(4)
    for t in range(len(seen)):
        for i in range(4):
            total = 0.0
            for j in range(4):
                total += move[i, j] * mean[j]
                cell = 0.0
                for k in range(4):
                    cell += move[i, k] * spread[k, j]
                half[i, j] = cell
            ahead[i] = total
        for i in range(4):
            for j in range(4):
                cell = 0.1 if i == j else 0.0
                for k in range(4):
                    cell += half[i, k] * move[j, k]
                wide[i, j] = cell
        for i in range(4):
            gain = wide[i, 0] / (wide[0, 0] + 0.5)
            mean[i] = ahead[i] + gain * (seen[t] - ahead[0])
            for j in range(4):
                spread[i, j] = wide[i, j] - gain * wide[0, j]
    return mean


@njit
def alignment(a, b):
    d = np.arange(len(a) + 1)[:, None] + np.arange(len(b) + 1)
    for i in range(len(a)):
        for j in range(len(b)):
            d[i + 1, j + 1] = min(d[i, j] + (a[i] != b[j]), min(d[i, j + 1], d[i + 1, j]) + 1)
    return d[-1, -1]


@njit(parallel=True)
def escape(a, b):
    steps = np.empty(len(a), np.int64)
    for i in prange(len(a)):
        x, y, n = 0.0, 0.0, 0
        while n < 200 and x * x + y * y < 4:
            x, y, n = x * x - y * y + a[i], 2 * x * y + b[i], n + 1
        steps[i] = n
    return steps
