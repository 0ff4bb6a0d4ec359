"""The two language models in plain NumPy and f64, over a config and weights as `transformers` names them."""

import numpy as np


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def causal_attention(q, k, v):
    """On [tokens, heads, width]. The heads of the result are side by side."""
    k, v = (np.repeat(each, q.shape[1] // each.shape[1], axis=1) for each in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1])
    weights = softmax(np.where(np.tri(len(q), dtype=bool), scores, -np.inf))
    return np.einsum("hqk,khd->qhd", weights, v).reshape(len(q), -1)


def gpt2_logits(config, weights, tokens):
    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + config["layer_norm_epsilon"])
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for layer in (f"h.{number}" for number in range(config["n_layer"])):
        qkv = np.split(linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn"), 3, axis=-1)
        mixed = causal_attention(*(each.reshape(len(x), config["n_head"], -1) for each in qkv))
        x = x + linear(mixed, f"{layer}.attn.c_proj")
        y = linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
        y = y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
        x = x + linear(y, f"{layer}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T


def rotary_frequencies(config):
    width, scaling = config["head_dim"], config.get("rope_scaling")
    for frequency in config["rope_theta"] ** (-np.arange(0, width, 2) / width):
        turns = scaling and scaling["original_max_position_embeddings"] * frequency / (2 * np.pi)
        if not scaling or turns > scaling["high_freq_factor"]:
            yield frequency
        else:
            ends = scaling["low_freq_factor"], scaling["high_freq_factor"]
            yield np.interp(turns, ends, [frequency / scaling["factor"], frequency])


def llama_logits(config, weights, tokens):
    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(x, name):
        return (
            x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]
        )

    def rotated(x):
        real, imaginary = np.split(x, 2, axis=-1)
        angles = np.arange(len(x))[:, None, None] * np.array(list(rotary_frequencies(config)))
        turned = (real + 1j * imaginary) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{number}" for number in range(config["num_hidden_layers"])):
        y, shape = norm(x, f"{layer}.input_layernorm"), (len(x), -1, config["head_dim"])
        q, k, v = (linear(y, f"{layer}.self_attn.{each}_proj").reshape(shape) for each in "qkv")
        x = x + linear(causal_attention(rotated(q), rotated(k), v), f"{layer}.self_attn.o_proj")
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(y, f"{layer}.mlp.gate_proj"), linear(y, f"{layer}.mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head")
