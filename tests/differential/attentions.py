"""Checks generated spellings of attention against `reference`, which stores the scores. For a long run:

python tests/differential/attentions.py FIRST_SEED COUNT [DEVICES]

Every size is taken as large enough. The values must have the same NaNs. A derivative is compared wherever the
stored form's is finite, since that one multiplies the zeros of a masked block by whatever they meet.
A program with half types or a `precision` is checked against the same one in f32, on the same numbers.
"""

import random
import sys
import traceback
from collections import Counter
from typing import NamedTuple
from unittest import mock

import numpy as np

import mlgraph
from mlgraph.core.elements import NUMPY_TYPES
from mlgraph.transforms import attention

# The scores, as [batch, heads, queries, keys], and the output. Each operand is [batch, heads, tokens, width].
PRODUCTS = [
    ("q @ swapaxes(whole(k), -1, -2)", "p @ whole(v)"),
    ("swapaxes(whole(k) @ swapaxes(q, -1, -2), -1, -2)", "einsum('bhkd,bhqk->bhqd', whole(v), p)"),
    (
        "einsum('bqhd,bkhd->bhqk', swapaxes(q, 1, 2) + 0.5, swapaxes(whole(k), 1, 2) + 0.5)",
        "swapaxes(einsum('bhqk,bkhd->bqhd', p, swapaxes(whole(v), 1, 2) + 0.5), 1, 2)",
    ),
    ("einsum('bqhd,bkd->bhqk', swapaxes(q, 1, 2), k[:, 0])", "einsum('bhqk,bkd->bhqd', p, v[:, 0])"),
    (
        "reshape(reshape(q, [B, G, -1, M, D]) @ swapaxes(k, -1, -2)[:, :, None], [B, H, M, N])",
        "reshape(reshape(p, [B, G, -1, M, N]) @ v[:, :, None], [B, H, M, -1])",
    ),
    ("q[0] @ swapaxes(whole(k), -1, -2)", "p @ whole(v)"),
    ("einsum('bhkd,qd->bhqk', whole(k), q[0, 0])", "p @ v[0, 0]"),
    ("q @ swapaxes(whole(k[:, :, ::-1] * 0.5), -1, -2)", "p @ whole(roll(v, 1, 2))"),
]
LOGITS = [
    "s / 3", "s * heat", "4 * tanh(s / 4)", "s + bias", "s + bias[0, 0]", "s * exp(bias[:, :, :1] / 4)",
    "s - abs(bias[:, :1, :1]) * abs(i - j) / 9", "s + bias[0, 0, clip(j - i + 5, 0, N - 1)]",
    "s + sin(s) * s / 9", "s + stop_gradient(bias)", "cast(cast(s, f64) - 0.1 * (i > j), s.dtype)",
    "s * (1 + bias[:, 0, (2 * i - 2 * j) // 7 % N] / 4)",
    "reshape(reshape(s, [B, H, -1]) + reshape(bias[0], [-1]) * heat, s.shape)",
    "s + bias[0, 0, cast(log(1.5 + abs(i - j + start)), i64)]",
]  # fmt: skip
MASKS = [
    "tril(ones([M, N], bool))", "j <= i + start", "(j <= i) & (i - j < 40)", "abs(i - j + start) <= 70",
    "i // 50 == j // 50", "j < lengths[:, None, None, None]", "seen", "~(j > 2 * i)",
    "documents[:M, None] == documents[:N]", "cast(j, u8) * cast(3, u8) < 100", "triu(ones([M, N]), -3) != 0",
    "i * 0.7 >= j - 20.5", "(j > 130) ^ (i > 100)", "minimum(j, 140) != 140", "(j % 3 == 0) | (j < 9)",
]  # fmt: skip
MASKINGS = [
    "where({}, s, -inf)", "where({}, s, -1e9)", "s + where({}, 0.0, -inf)",
    "s - 1e4 * (1 - cast({}, q.dtype))", "where(~({}), -3e38, s)",
]  # fmt: skip
# Each leaves the weights in p, and may leave a divisor for the output.
SOFTMAXES = [
    "p = softmax(s)",
    "p = swapaxes(softmax(swapaxes(s, 0, 3), 0), 0, 3)",
    "e = exp(s - top(s)); p = e / total(e)",
    "p = exp(s - top(s)); divisor = total(p)",
    "p = softmax(s - top(s))",
    "e = exp(s); p = e / total(e)",
    "e = exp(s - stop_gradient(top(s))) * ({}); p = e / (total(e) + 1e-3)",
    "e = where({}, exp(s - top(stop_gradient(s))), 0); p = e / total(e)",
    "p = exp(log_softmax(s))",
    "p = exp(s - logsumexp(s, -1, keepdims=True))",
    "p = softmax(s); p = where(isnan(p), 0, p)",
    "p = softmax(s) * (1 + ({})); p = p / total(p)",
]
WEIGHTINGS = ["p", "p", "dropout(p, 0.25)", "where({}, p, 0)", "where({}, 0, p) * heat", "p * bias[:, :1]"]
# Each gives a list of results, from `f` of the queries.
USES = {
    "value": "return [f(q)]",
    "gradient": "y = f(q); return [y] + grad(loss(y), [q, k, v, bias, heat], True)",
    "one gradient": "y = f(q); return [y, grad(loss(y), v)]",
    "loop": "y = twice(f, q); return [y] + grad(loss(y), [q, k, bias], True)",
    "second": "y = f(q); return [y, grad(loss(grad(loss(y), q)), k)]",
    "jvp": "y = f(q); return [y, jvp(y, q, cos(q))]",
    "vmap": "y = vmap(f)(stack([q, -q])); return [y, grad(loss(y), k)]",
    "vmap of gradient": "return [f(q)] + [vmap(lambda x: grad(loss(f(x)), x))(stack([q, -q]))]",
}
PROGRAM = """
default {dtype}
const B = {B}; const H = {H}; const G = {G}; const M = {M}; const N = {N}; const D = {D}
graph whole(x) {{ return repeat(x, H // G, 1) }}
graph top(s) {{ return max(s, axis=-1, keepdims=True) }}
graph total(e) {{ return sum(e, -1, keepdims=True) }}
graph loss(y) {{ return sum(sin(y)) }}
graph twice(f, x) {{ for n in range(2) {{ x = x / 2 + mean(f(x), -1, keepdims=True) }}; return x }}
graph main(
    q: {types.q}[B, H, M, D], k: {types.kv}[B, G, N, D], v: {types.kv}[B, G, N, W], bias: {types.q}[H, M, N],
    heat: {types.q}, start, lengths, seen, documents,
) {{
    graph f(q) {{
        i, j, divisor = arange(M)[:, None], arange(N), 1
        {body}
    }}
    {use}
}}"""


class Types(NamedTuple):
    q: str
    kv: str
    softmax: str
    precision: str = "exact"

    @property
    def rounding(self):
        return next((each for each in ("bf16", "f16", "tf32") if each in self), None)


F32 = Types("f32", "f32", "f32")
TYPES = [Types("f64", "f64", "f64")] * 4 + [F32] * 2 + [F32._replace(precision=x) for x in ("bf16", "tf32")]
for half in ("f16", "bf16"):
    TYPES += [Types(half, half, half), Types(half, half, "f32"), Types("f32", half, "f32")]
TYPES.append(Types("f32", "bf16", "f32", "bf16"))
TOLERANCES = {"bf16": 6e-2, "f16": 1e-2, "tf32": 1e-2}


def generate(chooser):
    """Gives the program for any types, and what was drawn."""

    def pick(forms):
        return chooser.choice(forms).format(chooser.choice(MASKS))

    use, (first, second) = chooser.choice(["gradient", "gradient", *USES]), chooser.choice(PRODUCTS)
    steps = [pick(LOGITS) for _ in range(chooser.randrange(3))]
    steps += [pick(MASKINGS) for _ in range(chooser.choice([0, 1, 1, 2]))]
    weighting = pick([each for each in WEIGHTINGS if "dropout" not in each or "vmap" not in use])
    lines = [f"s = {each}" for each in (first, "cast(s, SOFTMAX)", *steps)]
    lines += [pick(SOFTMAXES), f"p = cast({weighting}, q.dtype)"]
    sizes = {"B": chooser.choice([1, 2]), "G": chooser.choice([1, 2]), "D": chooser.choice([3, 8, 20, 64])}
    sizes |= {"H": sizes["G"] * chooser.choice([1, 2]), "M": chooser.choice([1, 3, 7, 20, 128, 200, 260])}
    sizes["N"] = chooser.choice([9, 64, 150, 256, 300] + [1100] * 4 * (sizes["M"] < 21))
    types, body = chooser.choice(TYPES), "\n        ".join([*lines, f"return ({second}) / divisor"])
    if types.rounding:  # mostly widths that tensor cores take
        sizes["D"] = chooser.choice([sizes["D"], 8, 24, 32, 64, 128])
    if "f16" in types:  # where they would be infinite
        body = body.replace("-1e9", "-3e4").replace("-3e38", "-6e4")

    def program(types):
        dtype, own = "f64" if "f64" in types else "f32", body.replace("SOFTMAX", types.softmax)
        return PROGRAM.format(**sizes, dtype=dtype, types=types, body=own, use=USES[use])

    return program, sizes, types, use


def arguments_for(rng, types, B, H, G, M, N, D):
    width = rng.choice([1, 5, 16, 64, 72] + [8, 16, 40, 64] * bool(types.rounding))
    shapes = [(B, H, M, D), (B, G, N, D), (B, G, N, width), (H, M, N), ()]
    dtypes = [NUMPY_TYPES[each] for each in (types.q, types.kv, types.kv, types.q, types.q)]
    spread = min(0.6, 1.2 / D**0.25) if types.rounding else 0.6  # an error in a large score is magnified
    floats = [np.asarray(spread * rng.normal(size=x)).astype(dtype) for x, dtype in zip(shapes, dtypes)]
    seen = rng.random((M, N)) < np.linspace(-0.1, 1, M)[:, None] * (np.arange(N) < 0.4 * N)
    documents = np.sort(rng.integers(0, 4, max(M, N)))
    return [*floats, rng.integers(0, N), rng.integers(0, N + 1, B), seen, documents]


def check(seed, devices):
    """Gives what was exercised."""
    program, sizes, types, use = generate(random.Random(seed))
    arguments, ways = arguments_for(np.random.default_rng(seed), types, **sizes), {use}
    text = program(types)
    # In f32, a score beside a mask of -1e4 keeps three digits.
    tolerance = TOLERANCES.get(types.rounding, 1e-7 if "f64" in types else 5e-3 if "1e4" in text else 2e-4)
    try:
        exact = [each.astype("f") for each in arguments[:5]] + arguments[5:] if types.rounding else arguments
        expected = mlgraph.loads(program(F32) if types.rounding else text, device="reference").main(*exact)
        for device in devices:
            with mock.patch.object(attention, "is_worthwhile", lambda *_: True):
                main = mlgraph.loads(text, device=device, precision=types.precision).main
                actual, report = main(*arguments), main.explain(*arguments).to_dict()
            for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
                compared = np.isfinite(wanted) | (number == 0)
                scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
                message = f"{device}, result {number}"
                np.testing.assert_allclose(
                    got.astype("d")[compared], wanted[compared], 0, tolerance * scale, err_msg=message
                )
            ways |= {each["kind"] for each in report["kernels"]} & {"attention"}
            ways |= {each["name"] for each in report["rewrites"]} & {"use-tensor-cores"}
            ways |= {each["why"] for each in report["unfused"] if each["what"] == "attention"}
    except Exception as error:
        error.add_note(f"{types}{text}")
        raise
    return ways


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    seen = Counter()
    for seed in range(first, first + count):
        try:
            seen.update(check(seed, (sys.argv[3:] or ["cpu,emulator"])[0].split(",")))
        except Exception:
            seen["failed"] += 1
            print(f"seed {seed}\n{traceback.format_exc(limit=-4)}", flush=True)
    print(dict(seen))
    sys.exit(seen["failed"] > 0)
