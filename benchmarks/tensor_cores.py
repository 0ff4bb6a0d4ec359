#!/usr/bin/env python3
"""Races PyTorch on a GPU's tensor cores: attention in bf16, and a training step of GPT-2 (small).

Attention meets PyTorch's flash kernel. The step has f32 weights and `precision="bf16"`, and meets
torch.compile under autocast, with PyTorch's fused Adam. Results are compared first. Then the two take turns,
and a ratio is PyTorch's time over ours. `--rehearse` runs the same code at tiny sizes, without a GPU.
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from ml_dtypes import bfloat16
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import mlgraph

GPT2 = Path(__file__).parents[1] / "examples/language_models/gpt2.mlg"
ATTENTION_TARGET, TRAINING_TARGET = 0.7, 1.0
LEARNING_RATE = 1e-4
FIXED_BYTES, ROW_BYTES = 6e9, 2e9  # estimates of what both sides' steps need together, and for each row
ATTENTION = """
graph forward(q: bf16[B, H, T, D], k: bf16[B, H, T, D], v: bf16[B, H, T, D]) {
    return attention(q, k, v, causal=CAUSAL)
}
graph with_gradient(q: bf16[B, H, T, D], k: bf16[B, H, T, D], v: bf16[B, H, T, D], dy: bf16[B, H, T, D]) {
    y = attention(q, k, v, causal=CAUSAL)
    return [y] + vjp(y, [q, k, v], dy)
}"""


class Course(NamedTuple):
    device: str
    torch_device: str
    rounds: int
    calls: int  # in a round
    attentions: list[tuple[tuple[int, ...], bool]]  # a shape, and whether it is causal
    gpt2: dict[str, int]
    batch: int


# The vocabulary is padded to a multiple of 64, as is usual, so that the last product's rows are aligned.
REAL = Course(
    "gpu", "cuda", 7, 20,
    [((8, 12, 1024, 64), True), ((4, 16, 4096, 64), True), ((4, 16, 4096, 64), False),
     ((4, 16, 4096, 128), True)],
    {"VOCABULARY": 50304, "CONTEXT": 1024, "WIDTH": 768, "LAYERS": 12, "HEADS": 12}, 8,
)  # fmt: skip
REHEARSAL = Course(
    "emulator", "cpu", 1, 1,
    [((1, 2, 512, 16), True)],
    {"VOCABULARY": 64, "CONTEXT": 512, "WIDTH": 32, "LAYERS": 1, "HEADS": 2}, 1,
)  # fmt: skip


def require_close(what, ours, theirs, tolerance):
    """Two lists of arrays, taken as one vector each."""
    pairs = [
        (np.asarray(x, "f"), y.detach().float().cpu().numpy()) for x, y in zip(ours, theirs, strict=True)
    ]
    error, size = np.linalg.norm([[np.linalg.norm(x - y), np.linalg.norm(y)] for x, y in pairs], axis=0)
    if not error <= tolerance * size:
        raise SystemExit(f"{what} differs from PyTorch's by {error / size:.2g} of its size")


def report(name, ours, theirs, target, course):
    wait = torch.cuda.synchronize if course.torch_device == "cuda" else lambda: None

    def seconds(call):
        wait()
        start = time.perf_counter()
        for _ in range(course.calls):
            call()
        wait()
        return (time.perf_counter() - start) / course.calls

    _, *rounds = [(seconds(ours), seconds(theirs)) for _ in range(1 + course.rounds)]
    own, ratio = statistics.median(x for x, _ in rounds), statistics.median(y / x for x, y in rounds)
    verdict = "met" if ratio >= target else "missed"
    print(f"| {name} | {1e3 * own:.3g} | {ratio:.2f}x | {target}x, {verdict} |", flush=True)


def flash(is_causal, q, k, v, dy=None):
    with torch.set_grad_enabled(dy is not None):
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
    return [y] if dy is None else [y, *torch.autograd.grad(y, [q, k, v], dy)]


def race_attention(course):
    rng = np.random.default_rng(0)
    for shape, is_causal in course.attentions:
        model = mlgraph.loads(f"const CAUSAL = {is_causal}\n{ATTENTION}", device=course.device)
        arrays = [rng.standard_normal(shape, "f").astype(bfloat16) for _ in range(4)]
        placed = [mlgraph.to_device(each, course.device) for each in arrays]
        tensors = [torch.from_numpy(x.astype("f")).to(course.torch_device, torch.bfloat16) for x in arrays]
        for tensor in tensors[:3]:
            tensor.requires_grad_()
        for way, count in (("forward", 3), ("with_gradient", 4)):
            name = f"{'causal ' * is_causal}attention {list(shape)}, {way.replace('_', ' ')}"
            ours, theirs = (
                partial(getattr(model, way), *placed[:count]),
                partial(flash, is_causal, *tensors[:count]),
            )
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                results = ours()
                for own, right in zip(results if count > 3 else [results], theirs(), strict=True):
                    require_close(name, [own], [right], 1e-2)
                report(name, partial(ours, keep_on_device=True), theirs, ATTENTION_TARGET, course)


def gpt2_loss(weights, tokens, layers, heads):
    def linear(x, name):
        return functional.linear(x, weights[f"{name}.weight"].T, weights[f"{name}.bias"])

    def norm(x, name):
        return functional.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    x = functional.embedding(tokens[:, :-1], weights["wte.weight"]) + weights["wpe.weight"]
    for layer in (f"h.{number}" for number in range(layers)):
        qkv = linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn").unflatten(-1, (3, heads, -1))
        mixed = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + linear(mixed.transpose(1, 2).flatten(2), f"{layer}.attn.c_proj")
        hidden = functional.gelu(linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc"), approximate="tanh")
        x = x + linear(hidden, f"{layer}.mlp.c_proj")
    logits = functional.linear(norm(x, "ln_f"), weights["wte.weight"])
    return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def fitting_batch(course):
    """Both sides keep their memory throughout, so a small card takes fewer rows."""
    free = torch.cuda.mem_get_info()[0] if course.torch_device == "cuda" else np.inf
    return int(np.clip((free - FIXED_BYTES) / ROW_BYTES, 1, course.batch))


def race_training(course):
    sizes, batch, prefix = course.gpt2, fitting_batch(course), "transformer."
    consts = sizes | {f"{each}_DROPOUT": 0.0 for each in ("EMBEDDING", "ATTENTION", "RESIDUAL")}
    model = mlgraph.load(GPT2, consts=consts, device=course.device, precision="bf16")
    weights = {
        name.removeprefix(prefix): torch.tensor(
            model.state[name], device=course.torch_device, requires_grad=True
        )
        for name in model.state
        if name.startswith(prefix) and name.endswith((".weight", ".bias"))
    }
    optimiser, loss_of = (
        torch.optim.Adam(weights.values(), LEARNING_RATE, fused=True),
        torch.compile(gpt2_loss),
    )
    tokens = np.random.default_rng(0).integers(0, sizes["VOCABULARY"], (batch, sizes["CONTEXT"] + 1))
    ours = partial(model.train, mlgraph.to_device(tokens, course.device), LEARNING_RATE)
    their_tokens = torch.tensor(tokens, device=course.torch_device)

    def theirs():
        optimiser.zero_grad()
        with torch.autocast(course.torch_device, torch.bfloat16):
            loss = loss_of(weights, their_tokens, sizes["LAYERS"], sizes["HEADS"])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0, foreach=True)
        optimiser.step()
        return loss

    require_close("GPT-2's loss", [ours()], [theirs()], 2e-3)
    moments = [model.state[f"{prefix}{name}.m"] for name in weights]  # a tenth of the first gradient
    require_close(
        "GPT-2's gradient", moments, [optimiser.state[x]["exp_avg"] for x in weights.values()], 5e-2
    )
    require_close("GPT-2's loss after a step", [ours()], [theirs()], 1e-2)
    name = f"GPT-2 training step, {batch} by {sizes['CONTEXT']} tokens"
    report(name, partial(ours, keep_on_device=True), theirs, TRAINING_TARGET, course)


def main():
    races = {"attention": race_attention, "training": race_training}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--races", nargs="+", choices=races, default=list(races))
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    if not options.rehearse and not (
        torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
    ):
        print("the races on tensor cores are left out: they need PyTorch on a GPU from Ampere on")
        return
    print("| race | ms | PyTorch | target |\n|---|--:|--:|---|")
    for name in options.races:
        races[name](REHEARSAL if options.rehearse else REAL)


if __name__ == "__main__":
    main()
