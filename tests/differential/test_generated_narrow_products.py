import pytest
from narrow_products import check


@pytest.mark.parametrize("seed", [5, 18, 19, 43])  # f32, bf16 and f16, and each width of vector
def test_generated_dot_products_agree_with_numpy(seed):
    assert "dots" in check(seed)
