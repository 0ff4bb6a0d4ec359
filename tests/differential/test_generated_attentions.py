"""A seeded sample of what attentions.py draws."""

from attentions import check


def test_generated_attentions_agree_with_their_stored_forms(compiled_device):
    for seed in (1, 2) if compiled_device == "cpu" else (4,):
        assert "attention" in check(seed, [compiled_device])
