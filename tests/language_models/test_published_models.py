"""Both language models with their published weights, against `transformers`. docs/weights.md has the figures.

`make test-models` installs what this needs, downloads 620 MB, and prints each difference.
"""

import json

import gpt2
import llama
import numpy as np
import pretrained
import pytest

pytestmark = pytest.mark.slow

TEXT = (
    "The river runs down from the hills to the mill. The miller wakes before the sun and opens the gate, and "
    "the water turns the wheel. At noon the baker comes with her cart. She takes six sacks and leaves a loaf."
)
PROMPTS = ["The capital of France is", "def fibonacci(n):\n", TEXT]
F32_TOLERANCE = 1e-3
BF16_TOLERANCES = {gpt2: 2.0, llama: 1.0}


def theirs(folder, dtype="float32"):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    model, faults = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=getattr(torch, dtype), output_loading_info=True, use_kernels=False
    )
    return model, [each for names in faults.values() for each in names]


def their_logits(model, tokens):
    import torch

    with torch.inference_mode():
        return model(torch.tensor([tokens])).logits[0].float().numpy()


def our_logits(example, model, tokens):
    return model.logits([tokens])[0] if example is gpt2 else model.logits(tokens, 0)


def published(example):
    pytest.importorskip("huggingface_hub")
    folder = pretrained.folder_of(example.MODEL)
    return folder, lambda text: pretrained.tokenizer_of(folder).encode(text).ids


def difference(what, a, b):
    print(f"\n{what}: at most {abs(a - b).max():.2g}, and {abs(a - b).mean():.2g} on average")
    return abs(a - b)


@pytest.mark.parametrize("example", [gpt2, llama])
def test_logits(example):
    folder, encode = published(example)
    tokens = encode(TEXT)
    exact, rounded = (their_logits(theirs(folder, each)[0], tokens) for each in ("float32", "bfloat16"))
    ours = {each: our_logits(example, example.load(folder, each), tokens) for each in ("f32", "bf16")}
    assert difference("f32", ours["f32"], exact).max() < F32_TOLERANCE
    assert difference("bf16", ours["bf16"], rounded).max() < BF16_TOLERANCES[example]
    our_error = difference("our bf16 from their f32", ours["bf16"], exact).mean()
    assert our_error < 1.25 * difference("their bf16 from their f32", rounded, exact).mean()


@pytest.mark.parametrize(("example", "settings"), [(gpt2, (1.0, 1)), (llama, ())])
def test_greedy_tokens(example, settings):
    folder, encode = published(example)
    ours, (other, _) = example.load(folder, "f32"), theirs(folder)
    for prompt in map(encode, PROMPTS):
        tokens = pytest.importorskip("torch").tensor([prompt])
        right = other.generate(tokens, do_sample=False, max_new_tokens=48, eos_token_id=None)[
            0, len(prompt) :
        ]
        assert list(pretrained.generate(ours, prompt, 48, *settings)) == right.tolist()


def test_a_tokenizer_that_was_saved_with_a_length_cuts_and_fills_nothing(tmp_path):
    folder, encode = published(gpt2)
    tokenizer = pretrained.tokenizer_of(folder)
    tokenizer.enable_truncation(16)
    tokenizer.enable_padding(length=16)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert [pretrained.prompt_of(tmp_path, each) for each in PROMPTS] == list(map(encode, PROMPTS))


def test_shards_that_transformers_writes(tmp_path):
    folder, encode = published(llama)
    other, _ = theirs(folder)
    other.save_pretrained(tmp_path, max_shard_size="150MB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    ours = llama.load(tmp_path, "f32").logits(encode(TEXT), 0)
    assert difference("shards", ours, their_logits(other, encode(TEXT))).max() < F32_TOLERANCE


def test_tuning_follows_pytorch_and_the_weights_load_back(tmp_path):
    source, encode = published(gpt2)
    torch, tokens, calm = pytest.importorskip("torch"), encode(TEXT), tmp_path / "calm"
    # The two sides would draw different dropouts.
    gpt2.save(gpt2.load(source), source, calm)
    config = json.loads((calm / "config.json").read_text()) | {
        f"{x}_pdrop": 0 for x in ("attn", "embd", "resid")
    }
    (calm / "config.json").write_text(json.dumps(config))
    ours, (other, _), rows = gpt2.load(calm), theirs(calm), torch.tensor([tokens])
    optimiser = torch.optim.Adam(other.parameters(), lr=1e-4)
    for _ in range(4):
        optimiser.zero_grad()
        (loss := other(rows, labels=rows).loss).backward()
        torch.nn.utils.clip_grad_norm_(other.parameters(), 1.0)
        optimiser.step()
        assert difference(f"a loss of {loss.item():.3f}", ours.train([tokens], 1e-4), loss.item()) < 1e-3

    gpt2.save(ours, calm, tmp_path / "tuned")
    back, faults = theirs(tmp_path / "tuned")
    assert not faults and back.lm_head.weight is back.transformer.wte.weight
    assert all(np.array_equal(each.detach(), ours.state[name]) for name, each in back.named_parameters())
    assert difference("tuned", ours.logits([tokens])[0], their_logits(back, tokens)).max() < F32_TOLERANCE
