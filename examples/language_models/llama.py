"""Continues a text with a published Llama-style model, always by its likeliest token.

python examples/language_models/llama.py "The capital of France is" [--model NAME_OR_FOLDER] [--float bf16]
"""

import argparse
from itertools import takewhile
from pathlib import Path

import numpy as np
import pretrained

import mlgraph

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK = 32  # a prompt is read in parts of one length, so a new prompt compiles nothing
DEFAULTS = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, "attention_bias": False, "mlp_bias": False}
SUPPORTED = {
    "model_type": ["llama"],
    "hidden_act": ["silu", "swish"],
    "sliding_window": [None],
    "rope_interleaved": [False],
    "partial_rotary_factor": [1],
    "quantization_config": [None],
    "auto_map": [None],
}
LLAMA3_SCALING = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"


def consts_of(folder):
    config = pretrained.read_config(folder, DEFAULTS, SUPPORTED)
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    pretrained.require(folder / "config.json", "rope_type", kind, ["default", "llama3"])
    pretrained.require(
        folder / "config.json", "partial_rotary_factor", rope.get("partial_rotary_factor", 1), [1]
    )
    width, heads = config["hidden_size"], config["num_attention_heads"]
    return {
        "VOCABULARY": config["vocab_size"],
        "WIDTH": width,
        "HIDDEN": config["intermediate_size"],
        "LAYERS": config["num_hidden_layers"],
        "HEADS": heads,
        "KEY_HEADS": config.get("num_key_value_heads", heads),
        "HEAD_WIDTH": config.get("head_dim", width // heads),
        "EPSILON": config["rms_norm_eps"],
        "TIED": config["tie_word_embeddings"],
        "ATTENTION_BIAS": config["attention_bias"],
        "MLP_BIAS": config["mlp_bias"],
        "ROPE_BASE": rope.get("rope_theta", config.get("rope_theta", 10000)),
        "ROPE_SCALING": [rope[name] for name in LLAMA3_SCALING] if kind == "llama3" else None,
    }


def load(folder, float_type="bf16", context=256, **options):
    """The program with the folder's weights, and room for at least `context` tokens."""
    consts = consts_of(folder) | {"FLOAT": float_type, "CONTEXT": context + -context % CHUNK}
    model = mlgraph.load(Path(__file__).with_suffix(".mlg"), consts=consts, **options)
    model.state.load(folder / "model.safetensors", strict=False)
    return model


def generate(model, prompt, count):
    """Yields the `count` tokens that follow the prompt's."""
    *earlier, token = prompt
    # A token sees only the places up to its own, and decoding overwrites the padding before that reaches it.
    padded = np.array(earlier + [0] * (-len(earlier) % CHUNK), np.int64)
    for start in range(0, len(padded), CHUNK):
        model.read(padded[start : start + CHUNK], start)
    for position in range(len(earlier), len(earlier) + count):
        yield (token := int(model.step(token, position)))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompt")
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("--float", default="bf16", choices=["f32", "bf16", "f16"])
    parser.add_argument("--tokens", type=int, default=64, help="the most to add")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    folder = pretrained.folder_of(options.model)
    tokenizer, stops = pretrained.tokenizer_of(folder), pretrained.stop_tokens(folder)
    if not (prompt := tokenizer.encode(options.prompt).ids):
        parser.error("the prompt is empty")
    context = max(256, 1 << (len(prompt) + options.tokens).bit_length())
    model = load(folder, options.float, context, device=options.device)
    tokens = takewhile(lambda token: token not in stops, generate(model, prompt, options.tokens))
    print(tokenizer.decode([*prompt, *tokens]))


if __name__ == "__main__":
    main()
