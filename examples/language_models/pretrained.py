"""What the two language models share: finding a published model, and reading its settings."""

import json
from pathlib import Path

FILES = ["config.json", "generation_config.json", "model*.safetensors*", "tokenizer*", "*.jinja"]


def folder_of(name):
    """A folder as it is, or else the local copy of the model of that name on the Hugging Face hub."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(str(name), allow_patterns=FILES))


def read_config(folder, defaults, supported):
    """The settings in config.json. `supported` lists the values that are implemented, default first."""
    path = folder / "config.json"
    given = {name: value for name, value in json.loads(path.read_text("utf-8")).items() if value is not None}
    for name, values in supported.items():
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
