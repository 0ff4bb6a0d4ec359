"""After `y[:n] = x`, what lies past `n` is data, though the mask that chooses it is like that of padding."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlgraph

Q, K, V = np.random.default_rng(0).standard_normal((3, 2048, 4), np.float32)


@pytest.mark.parametrize(
    ("body", "fuses"),
    [
        ("return softmax((q @ k.T / 2)[:, :n]) @ v[:n]", True),
        ("return grad(sum(sin(softmax((q @ k.T / 2)[:, :n]) @ v[:n])), k)", True),
        ("return grad(sum(sin(softmax((q @ k.T)[:n]) @ v)), q)", True),
        ("return softmax(q @ k.T)[:n] @ v", True),
        ("return softmax(q @ k.T)[:, :n] @ v[:n]", False),
        ("s = zeros([16, 2048]); s[:, :n] = q @ k[:n].T; return softmax(s) @ v", False),
        ("w = zeros([16, 2048]); w[:n] = softmax(q[:n] @ k.T); return w @ v", False),
        ("e = exp(q @ k.T); return e @ v / sum(e[:, :n], 1, keepdims=True)", False),
        ("s = q @ k.T; m = zeros([16, 1]); m[:n] = max(s, axis=1, keepdims=True)[:n]; e = exp(s - m)\n"
         "return e @ v, sum(e, 1)", True),
    ],
)  # fmt: skip
def test_attention_drops_only_the_masks_that_no_reader_sees_past(body, fuses):
    text = f"graph main(q, k, v, n: i64) {{ {body} }}"
    main, arguments = mlgraph.loads(text, "cpu").main, (Q[:16], K, V, 9)
    got, wanted = main(*arguments), mlgraph.loads(text, "reference").main(*arguments)
    assert_allclose(np.column_stack(got), np.column_stack(wanted), 1e-3, 1e-3)
    assert ('symbol = "attention"' in main.emit("optimized", *arguments)) == fuses


def test_filled_indices_are_indices(loads):
    main = loads("graph main(ids, n: i64, table) { at = 0 * ids; at[:n] = ids[:n]; return table[at] }").main
    ids = np.arange(4096) % 50
    for n in (4096, 10):
        assert_array_equal(main(ids, n, K[:50]), K[np.where(np.arange(4096) < n, ids, 0)])


def test_the_first_of_filled_extremes_wins(loads):
    main = loads("graph main(x, n: i64) { y = full(x.shape, -inf); y[:n] = x[:n]; return argmax(y) }").main
    assert [main(K[:, 0], n) for n in (0, 99)] == [0, K[:99, 0].argmax()]


def test_filled_zeros_tie_but_padding_does_not(loads):
    model = loads(
        """
        graph filled(x, n: i64) { y = zeros([4]); y[:n] = x[:n]; return grad(max(y), x) }
        graph padded(x: f32[B <= 64]) {
            total = 0.0
            for i in range(3) { total += max(x + i) }
            return grad(total, x)
        }
        """
    )
    assert_array_equal(model.filled(np.zeros(4, "f"), 1), [0.25, 0, 0, 0])
    assert_array_equal(model.padded([-np.inf] * 2), [1.5, 1.5])
