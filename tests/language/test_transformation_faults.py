"""Faults that testing nested transformations has found. In each snippet x is [1, 2, 3] and i is 1."""

from snippets import check_all


def test_a_shared_product_that_no_row_reaches_adds_nothing_to_a_gradient(device):
    def gradient(product, least):
        return (
            f"w = x * 1; graph f(a) {{ if a > {least} {{ return a * sum({product}) }}; return w[0] }}; "
            "return grad(sum(vmap(f)(x)), w)"
        )

    check_all(
        {
            gradient("log(w - 1) @ w", 5): [3, 0, 0],
            gradient("sparse([[0, 0]], log(w[:1] - 1), [1, 3]) @ w", 5): [3, 0, 0],
            gradient("w @ w", 2): [8, 12, 18],
        },
        device,
    )


def test_a_product_in_a_loop_that_never_runs_adds_nothing_to_a_gradient(device):
    loop = "graph f(w) { y = sum(w); while y > 7 { y -= w @ log(w) }; return y }; "
    check_all(
        {
            loop + "w = x - 2; return grad(f(w), w)": [1, 1, 1],
            loop + "w = stack([x - 2, 3 + 0 * x]); return grad(sum(vmap(f)(w)), w)[0]": [1, 1, 1],
            "w = x - 2; y = sum(w); for n in range(i - 1) { y -= w @ log(w) }; return grad(y, w)": [1, 1, 1],
        },
        device,
    )
