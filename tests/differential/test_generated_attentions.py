"""A seeded sample of what attentions.py draws."""

from attentions import check


def test_a_generated_attention_agrees_with_its_stored_form(compiled_device):
    seed, schedule = (3, set()) if compiled_device == "cpu" else (1062, {"use-tensor-cores"})
    assert check(seed, [compiled_device]) == {"attention", "gradient", *schedule}
