"""A seeded sample of what attentions.py draws."""

from attentions import check


def test_a_generated_attention_agrees_with_its_stored_form(compiled_device):
    assert check(3 if compiled_device == "cpu" else 4, [compiled_device]) == {"attention", "gradient"}
