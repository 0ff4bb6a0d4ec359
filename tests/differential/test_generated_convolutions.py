import pytest
from convolutions import check


@pytest.mark.parametrize("seed", [0, 1, 3, 4, 5])
def test_a_generated_convolution_agrees_with_numpy(seed, device):
    check(seed, device)
