"""Both language models on tiny random weights, from folders like published ones, against NumPy."""

import json
import sys
import warnings
from types import SimpleNamespace

import gpt2
import llama
import numpy as np
import pretrained
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file
from transcriptions import gpt2_logits, llama_logits, softmax

import mlgraph

GPT2 = {"model_type": "gpt2", "vocab_size": 23, "n_positions": 24, "n_embd": 12, "n_layer": 2, "n_head": 3}
GPT2 |= {"n_inner": 20, "layer_norm_epsilon": 0.01, "embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0}
TIED = {"model_type": "llama", "vocab_size": 23, "hidden_size": 12, "intermediate_size": 20, "head_dim": 8}
TIED |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 0.01}
TIED |= {"rope_theta": 100, "tie_word_embeddings": True}
SCALING = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALING |= {"original_max_position_embeddings": 32}  # of four frequencies, one is kept and one is blended
UNTIED = TIED | {
    "tie_word_embeddings": False,
    "attention_bias": True,
    "mlp_bias": True,
    "rope_scaling": SCALING,
}
PROMPT = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5]


def gpt2_shapes():
    layers = {"ln_1": [12], "attn.c_attn": [12, 36], "attn.c_proj": [12, 12]}
    layers |= {"ln_2": [12], "mlp.c_fc": [12, 20], "mlp.c_proj": [20, 12]}
    layers = {f"h.{number}.{name}": shape for number in (0, 1) for name, shape in layers.items()}
    layers |= {"ln_f": [12]}
    shapes = {
        f"{name}.weight": shape for name, shape in (layers | {"wte": [23, 12], "wpe": [24, 12]}).items()
    }
    return shapes | {f"{name}.bias": shape[-1:] for name, shape in layers.items()}


def llama_shapes(config):
    layers = {"self_attn.q_proj": [32, 12], "self_attn.k_proj": [16, 12], "self_attn.v_proj": [16, 12]}
    layers |= {"self_attn.o_proj": [12, 32], "input_layernorm": [12], "post_attention_layernorm": [12]}
    layers |= {"mlp.gate_proj": [20, 12], "mlp.up_proj": [20, 12], "mlp.down_proj": [12, 20]}
    layers = {f"model.layers.{number}.{name}": shape for number in (0, 1) for name, shape in layers.items()}
    layers |= {"model.embed_tokens": [23, 12], "model.norm": [12]}
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    if config is UNTIED:
        shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items() if name.endswith("_proj")}
        shapes |= {"lm_head.weight": [23, 12]}
    return shapes


def publish(folder, config, shapes, dtype=np.float32, shards=1):
    """Writes a model with random weights, and gives those in f64."""
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.4, shape).astype(dtype) for name, shape in shapes.items()}
    (folder / "config.json").write_text(json.dumps(config))
    homes = dict.fromkeys(weights, "model.safetensors")
    if shards > 1:
        homes = {name: f"model-{at % shards + 1}-of-{shards}.safetensors" for at, name in enumerate(weights)}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    for file in set(homes.values()):
        save_file({name: weights[name] for name in weights if homes[name] == file}, folder / file)
    return {name: each.astype(float) for name, each in weights.items()}


def greedy(logits_of, count):
    tokens = list(PROMPT)
    for _ in range(count):
        tokens.append(logits_of(tokens)[-1].argmax())
    return tokens[len(PROMPT) :]


def test_llama_decodes_from_shards_until_its_cache_is_full(tmp_path):
    weights = publish(tmp_path, UNTIED, llama_shapes(UNTIED), shards=3)
    model = llama.load(tmp_path, "f32", context=24, device="cpu")
    right = greedy(lambda tokens: llama_logits(UNTIED, weights, tokens), 14)
    assert len(set(right)) > 2 and list(pretrained.generate(model, PROMPT, 14)) == right
    with pytest.raises(ValueError, match="a context of 24 cannot add 15 tokens to a prompt of 11"):
        next(pretrained.generate(model, PROMPT, 15))
    with pytest.raises(mlgraph.RunError):
        model.step(1, 24)


@pytest.mark.parametrize(
    ("config", "float_type", "where", "tolerance"),
    [(UNTIED, "f32", "reference", 1e-5), (TIED, "bf16", "cpu", 0.03)],
)
def test_llama_gives_the_logits_of_a_text_in_parts(tmp_path, config, float_type, where, tolerance):
    weights = publish(tmp_path, config, llama_shapes(config), bfloat16)
    model = llama.load(tmp_path, float_type, context=16, device=where)
    parts = [model.logits(PROMPT[start : start + 5], start) for start in (0, 5)]
    assert_allclose(np.concatenate(parts), llama_logits(config, weights, PROMPT[:10]), atol=tolerance)
    assert {each.itemsize for each in model.state.values()} == {4 if float_type == "f32" else 2}


@pytest.mark.parametrize(("example", "settings"), [(llama, ()), (gpt2, (1.0, 1))])
def test_prompts_of_every_length_share_one_compile(tmp_path, example, settings):
    config, shapes = (TIED, llama_shapes(TIED)) if example is llama else (GPT2, gpt2_shapes())
    weights, logits_of = publish(tmp_path, config, shapes), llama_logits if example is llama else gpt2_logits
    model = example.load(tmp_path, "f32", device="reference", **{"context": 24} if example is llama else {})
    with warnings.catch_warnings(action="error"):  # of a sixth compile
        for length in (11, 1, 2, 3, 5, 7, 8, 9):
            (token,) = pretrained.generate(model, PROMPT[:length], 1, *settings)
            assert token == logits_of(config, weights, PROMPT[:length])[-1].argmax()


def test_gpt2_samples_from_the_likeliest_tokens(tmp_path):
    weights = publish(tmp_path, GPT2, gpt2_shapes() | {"h.0.attn.bias": [1, 1, 24, 24]}, shards=2)
    model = gpt2.load(tmp_path, device="cpu")
    right = greedy(lambda tokens: gpt2_logits(GPT2, weights, tokens), 14)
    assert list(pretrained.generate(model, PROMPT, 14, 1e-6, 4)) == right
    scores = gpt2_logits(GPT2, weights, PROMPT)[-1]
    chances = softmax(np.where(scores >= np.sort(scores)[-4], scores / 0.5, -np.inf))
    draws = [int(model.step(PROMPT[-1], len(PROMPT) - 1, 0.5, 4)) for _ in range(4000)]
    assert set(draws) == set(np.flatnonzero(chances))
    assert_allclose(np.bincount(draws, minlength=23) / 4000, chances, atol=0.03)


def test_gpt2_is_tuned_and_saved_under_the_names_of_transformers(tmp_path):
    weights = publish(tmp_path, GPT2, gpt2_shapes())

    def loss_of(weights):
        return -np.log(softmax(gpt2_logits(GPT2, weights, PROMPT[:-1]))[range(10), PROMPT[1:]]).mean()

    model = gpt2.load(tmp_path, device="cpu")
    losses = list(gpt2.fine_tune(model, PROMPT, steps=40, batch=2, length=10, lr=0.02))
    gpt2.save(model, tmp_path, tmp_path / "tuned")
    tuned = load_file(tmp_path / "tuned/model.safetensors")
    assert set(tuned) == {f"transformer.{name}" for name in weights}
    tuned = {name: tuned[f"transformer.{name}"].astype(float) for name in weights}
    assert_allclose(losses[0], loss_of(weights), rtol=1e-5)
    assert loss_of(tuned) < losses[0] / 5
    assert json.loads((tmp_path / "tuned/config.json").read_text())["dtype"] == "float32"
    again = gpt2.load(tmp_path / "tuned", device="reference")
    assert_allclose(again.logits([PROMPT])[0], gpt2_logits(GPT2, tuned, PROMPT), atol=2e-5)


@pytest.mark.parametrize(
    ("example", "setting", "named"),
    [
        (llama, {"model_type": "mistral"}, "model_type"),
        (llama, {"hidden_act": "gelu"}, "hidden_act"),
        (llama, {"sliding_window": 8}, "sliding_window"),
        (llama, {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type"),
        (llama, {"rope_parameters": {"rope_type": "yarn"}}, "rope_type"),
        (llama, {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        (llama, {"quantization_config": {"bits": 4}}, "quantization_config"),
        (gpt2, {"activation_function": "relu"}, "activation_function"),
        (gpt2, {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        (gpt2, {"tie_word_embeddings": False}, "tie_word_embeddings"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, example, setting, named):
    (tmp_path / "config.json").write_text(json.dumps((TIED if example is llama else GPT2) | setting))
    with pytest.raises(ValueError, match=f"config.json sets {named} to"):
        example.load(tmp_path)


def test_a_weight_that_the_config_does_not_call_for_is_refused(tmp_path):
    publish(tmp_path, TIED, llama_shapes(UNTIED))
    with pytest.raises(
        mlgraph.InputError, match=r"the program has no model\.layers\.0\.mlp\.down_proj\.bias"
    ):
        llama.load(tmp_path, device="reference")


def script(monkeypatch, example, *arguments):
    """Runs it with a tokenizer whose words are numbers."""
    tokenizer = SimpleNamespace(
        encode=lambda text: SimpleNamespace(ids=list(map(int, text.split()))), decode=json.dumps
    )
    monkeypatch.setattr(pretrained, "tokenizer_of", lambda folder: tokenizer)
    monkeypatch.setattr(sys, "argv", ["script", "--device", "reference", *map(str, arguments)])
    pretrained.run(example.main)


def test_an_empty_text_is_continued_until_the_context_is_full(tmp_path, monkeypatch, capsys):
    publish(tmp_path, GPT2 | {"bos_token_id": 7}, gpt2_shapes())
    (tmp_path / "generation_config.json").write_text("{}")
    script(monkeypatch, gpt2, "", "--model", tmp_path, "--tokens", 100)
    tokens = json.loads(capsys.readouterr().out)
    assert tokens[0] == 7 and len(tokens) == 25


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--model", "./absent"], "neither a folder nor a name on the hub"),
        (["--model", "."], "has no model.safetensors"),
        (["--model", ".", "--train", "absent", "--save", "config.json"], "File exists"),
    ],
)
def test_bad_input_ends_a_script_with_its_cause(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(GPT2))
    with pytest.raises(SystemExit, match=words):
        script(monkeypatch, gpt2, "1 2", *arguments)
