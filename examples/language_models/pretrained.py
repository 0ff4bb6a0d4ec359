"""What the two language models share: a published model's folder, and the loop that writes text."""

import json
from itertools import takewhile
from math import gcd
from pathlib import Path

import numpy as np

SETTINGS = ["config.json", "generation_config.json", "tokenizer*", "vocab.json", "merges.txt"]
EVERY_MODEL = {"quantization_config": [None], "auto_map": [None]}  # the second names a model's own code


def folder_of(name):
    """A folder as it is, or else the local copy of the model of that name on the Hugging Face hub."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(str(name), allow_patterns=[*SETTINGS, "model*.safetensors*"]))


def weights_in(folder):
    """The one file of weights, or else the index of its shards."""
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    return index if index.exists() and not whole.exists() else whole


def read_config(folder, defaults, supported):
    """The settings in config.json. `supported` lists the values that are implemented, default first."""
    path = folder / "config.json"
    given = {name: value for name, value in json.loads(path.read_text("utf-8")).items() if value is not None}
    for name, values in (supported | EVERY_MODEL).items():
        require(path, name, given.get(name, values[0]), values)
    return defaults | {name: values[0] for name, values in supported.items()} | given


def require(path, name, value, values):
    if value not in values:
        raise ValueError(
            f"{path} sets {name} to {value!r}, but only {' or '.join(map(repr, values))} is supported"
        )


def stop_tokens(folder):
    path = next(each for each in (folder / "generation_config.json", folder / "config.json") if each.exists())
    tokens = json.loads(path.read_text("utf-8")).get("eos_token_id")
    return tokens if isinstance(tokens, list) else [tokens]


def tokenizer_of(folder):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def generate(model, prompt, count, *settings):
    """Yields the `count` tokens that follow the prompt's. The settings go to the program's `step`."""
    context = model.state["caches.0.keys"].shape[-2]
    if not 0 < len(prompt) <= context - count + 1:
        raise ValueError(f"a context of {context} cannot add {count} tokens to a prompt of {len(prompt)}")
    *earlier, token = prompt
    # Parts of one length compile once. No token sees the padding, since a step overwrites its own place.
    chunk = gcd(context, 32)
    padded = np.array(earlier + [0] * (-len(earlier) % chunk), np.int64)
    for start in range(0, len(padded), chunk):
        model.read(padded[start : start + chunk], start)
    for position in range(len(earlier), len(earlier) + count):
        yield (token := int(model.step(token, position, *settings)))


def continued(model, folder, text, count, *settings):
    """The text, and at most `count` more tokens."""
    tokenizer, stops = tokenizer_of(folder), stop_tokens(folder)
    prompt = tokenizer.encode(text).ids
    tokens = takewhile(lambda token: token not in stops, generate(model, prompt, count, *settings))
    return tokenizer.decode([*prompt, *tokens])
