"""Samples from a published GPT-2, after fine-tuning it on a text if one is given.

    python examples/language_models/gpt2.py "The meaning of life is" [--temperature 0.8] [--top 40]
    python examples/language_models/gpt2.py "The licensor" --train LICENSE --steps 30 --save tuned
    mpiexec -n 2 python examples/language_models/gpt2.py "The licensor" --train LICENSE --mpi

`--save` writes a folder that `--model` takes, and so does `from_pretrained` in `transformers`.
"""

import argparse
import json
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pretrained

import mlgraph

MODEL = "distilbert/distilgpt2"
DEFAULTS = {"layer_norm_epsilon": 1e-5, "embd_pdrop": 0.1, "attn_pdrop": 0.1, "resid_pdrop": 0.1}
GELUS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu": "none"}
SUPPORTED = {
    "model_type": ["gpt2"],
    "activation_function": list(GELUS),
    "tie_word_embeddings": [True],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "reorder_and_upcast_attn": [False],
    "add_cross_attention": [False],
    "pruned_heads": [{}],
}


def consts_of(folder):
    config = pretrained.read_config(folder, DEFAULTS, SUPPORTED)
    return {
        "VOCABULARY": config["vocab_size"],
        "CONTEXT": config["n_positions"],
        "WIDTH": config["n_embd"],
        "HIDDEN": config.get("n_inner", 4 * config["n_embd"]),
        "LAYERS": config["n_layer"],
        "HEADS": config["n_head"],
        "EPSILON": config["layer_norm_epsilon"],
        "GELU": GELUS[config["activation_function"]],
        "EMBEDDING_DROPOUT": config["embd_pdrop"],
        "ATTENTION_DROPOUT": config["attn_pdrop"],
        "RESIDUAL_DROPOUT": config["resid_pdrop"],
    }


def load(folder, float_type="f32", **options):
    consts = consts_of(folder) | {"FLOAT": float_type}
    model = mlgraph.load(Path(__file__).with_suffix(".mlg"), consts=consts, **options)
    # Older files lack the prefix and hold each layer's mask, and some hold the tied head twice.
    model.state.load(
        pretrained.weights_in(folder),
        rename=lambda name: "transformer." + name.removeprefix("transformer."),
        ignore=["caches.*", "*.attn.bias", "*.attn.masked_bias", "*lm_head.weight"],
    )
    return model


def save(model, source, folder):
    """The model's weights, beside the settings and the tokenizer of the folder that it came from."""
    folder.mkdir(parents=True, exist_ok=True)
    model.state.export(folder / "model.safetensors", ignore="caches.*")
    if not folder.samefile(source):
        for path in (path for pattern in pretrained.SETTINGS for path in source.glob(pattern)):
            shutil.copyfile(path, folder / path.name)
    config = json.loads((folder / "config.json").read_text("utf-8"))
    # `transformers` converts the weights to the type that this names, under either key.
    config |= dict.fromkeys(["dtype", "torch_dtype"], model.state["transformer.ln_f.bias"].dtype.name)
    (folder / "config.json").write_text(json.dumps(config, indent=2), "utf-8")


def fine_tune(model, tokens, steps, batch, length, lr, seed=0, rank=0):
    """Yields the loss of each step, on rows that are drawn from the tokens."""
    if len(tokens) <= length:
        raise ValueError(f"rows of {length} need more than the text's {len(tokens)} tokens")
    rows = np.lib.stride_tricks.sliding_window_view(tokens, length + 1)
    rng = np.random.Generator(np.random.PCG64(seed).jumped(rank))
    for _ in range(steps):
        yield float(model.train(rng.choice(rows, batch), lr))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("prompt")
    parser.add_argument("--model", default=MODEL, help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("--float", default="f32", choices=["f32", "bf16"])
    parser.add_argument(
        "--precision", default="exact", choices=["exact", "tf32", "bf16"], help="of f32 products"
    )
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tokens", type=int, default=64, help="the most to add")
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--top", type=int, default=40, help="draw from this many of the likeliest tokens")
    parser.add_argument("--train", type=Path, metavar="TEXT_FILE")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=64, help="of each row of a batch")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--save", type=Path, metavar="FOLDER")
    parser.add_argument("--mpi", action="store_true", help="train on every rank, each with rows of its own")
    options = parser.parse_args()
    if not (options.temperature > 0 and options.top > 0):
        parser.error("--temperature and --top must be positive; for the likeliest token, give --top 1")
    folder = pretrained.folder_of(options.model)
    prompt = pretrained.prompt_of(folder, options.prompt)
    if options.save:  # a fault here must not wait until the training is done
        options.save.mkdir(parents=True, exist_ok=True)
    comm = import_module("mpi4py.MPI").COMM_WORLD if options.mpi else None
    rank = comm.rank if comm else 0
    settings = {"precision": options.precision, "device": options.device, "seed": options.seed}
    model = load(folder, options.float, comm=comm, **settings)
    if options.train:
        tokens = pretrained.tokenizer_of(folder).encode(options.train.read_text("utf-8")).ids
        losses = fine_tune(
            model, tokens, options.steps, options.batch, options.length, options.lr, options.seed, rank
        )
        for step, loss in enumerate(losses, 1):
            if rank == 0:
                print(f"step {step}: loss {loss:.3f}", flush=True)
    if options.save and rank == 0:
        save(model, folder, options.save)
    text = pretrained.continued(model, folder, prompt, options.tokens, options.temperature, options.top)
    if rank == 0:
        print(text)


if __name__ == "__main__":
    pretrained.run(main)
