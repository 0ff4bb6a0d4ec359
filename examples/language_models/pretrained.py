"""What the two language models share: a published model's folder, and the loop that writes text."""

import json
import sys
from itertools import takewhile
from pathlib import Path

import numpy as np

import mlgraph

SETTINGS = [
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "*_tokens*.json",
    "vocab.json",
    "merges.txt",
]
EVERY_MODEL = {"quantization_config": [None], "auto_map": [None]}  # the second names a model's own code


def run(main):
    """Bad input ends a script with its cause, and no traceback."""
    try:
        main()
    except (mlgraph.Error, OSError, ValueError) as error:
        sys.exit(str(error))


def folder_of(name):
    """A folder as it is, or else the local copy of the model of that name on the Hugging Face hub."""
    if Path(name).is_dir():
        return Path(name)
    if Path(name).exists() or str(name).startswith((".", "/", "~")) or len(Path(name).parts) > 2:
        raise ValueError(f"{name} is neither a folder nor a name on the hub")
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(str(name), allow_patterns=[*SETTINGS, "model*.safetensors*"]))


def weights_in(folder):
    """The one file of weights, or else the index of its shards."""
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if not (whole.exists() or index.exists()):
        raise ValueError(f"{folder} has no {whole.name}; `save_pretrained` in transformers writes one")
    return whole if whole.exists() else index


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


def special_tokens(folder, role):
    """Those that begin ("bos") or end ("eos") a text."""
    for path in filter(Path.exists, [folder / "generation_config.json", folder / "config.json"]):
        if (tokens := json.loads(path.read_text("utf-8")).get(f"{role}_token_id")) is not None:
            return tokens if isinstance(tokens, list) else [tokens]
    return []


def tokenizer_of(folder):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
    # A tokenizer that was saved after training remembers how its batches were cut and filled.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def prompt_of(folder, text):
    """An empty text is the token that begins one."""
    return tokenizer_of(folder).encode(text).ids or special_tokens(folder, "bos")


def context_of(model):
    return model.state["caches.0.keys"].shape[-2]


def generate(model, prompt, count, *settings):
    """Yields the `count` tokens that follow the prompt's. The settings go to the program's `step`."""
    context = context_of(model)
    if not 0 < len(prompt) <= context - count + 1:
        raise ValueError(f"a context of {context} cannot add {count} tokens to a prompt of {len(prompt)}")
    *earlier, token = prompt
    model.read(np.array(earlier, np.int64), 0)
    for position in range(len(earlier), len(earlier) + count):
        yield (token := int(model.step(token, position, *settings)))


def continued(model, folder, prompt, count, *settings):
    """The prompt's text, and at most `count` more tokens: a stop token or a full context ends it sooner."""
    stops, room = special_tokens(folder, "eos"), max(context_of(model) + 1 - len(prompt), 1)
    tokens = takewhile(lambda token: token not in stops, generate(model, prompt, min(count, room), *settings))
    return tokenizer_of(folder).decode([*prompt, *tokens])
