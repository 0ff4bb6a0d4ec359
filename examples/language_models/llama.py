"""Continues a text with a published Llama-style model, always by its likeliest token.

python examples/language_models/llama.py "The capital of France is" [--model NAME_OR_FOLDER] [--float bf16]
"""

import argparse
from pathlib import Path

import pretrained

import mlgraph

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULTS = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, "attention_bias": False, "mlp_bias": False}
SUPPORTED = {
    "model_type": ["llama"],
    "hidden_act": ["silu", "swish"],
    "sliding_window": [None],
    "rope_interleaved": [False],
    "partial_rotary_factor": [1],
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
    """The program with the folder's weights, and a cache for `context` tokens."""
    consts = consts_of(folder) | {"FLOAT": float_type, "CONTEXT": context}
    model = mlgraph.load(Path(__file__).with_suffix(".mlg"), consts=consts, **options)
    # Older files hold the rotary frequencies too, and some hold a tied head twice.
    ignore = ["caches.*", "*.rotary_emb.inv_freq"] + ["lm_head.weight"] * consts["TIED"]
    model.state.load(pretrained.weights_in(folder), ignore=ignore)
    return model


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
    prompt = pretrained.prompt_of(folder, options.prompt)
    length = len(prompt) + options.tokens
    model = load(folder, options.float, max(256, 1 << (length - 1).bit_length()), device=options.device)
    print(pretrained.continued(model, folder, prompt, options.tokens))


if __name__ == "__main__":
    pretrained.run(main)
