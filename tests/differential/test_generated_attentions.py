"""A seeded sample of what attentions.py draws."""

from attentions import check


def test_a_generated_attention_agrees_with_its_stored_form(compiled_device, has_tensor_cores):
    seed, schedule = (1062, {"use-tensor-cores"}) if has_tensor_cores else (3, set())
    assert check(seed, [compiled_device]) == {"attention", "gradient", *schedule}
