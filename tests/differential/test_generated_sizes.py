"""A seeded sample of what sizes.py draws."""

import pytest
from sized_programs import DERIVATIVES
from sizes import check


@pytest.mark.parametrize("first", range(0, 8, 4))
def test_bounded_programs_agree_with_their_static_selves(first):
    assert {check(seed, ["reference"]) for seed in range(first, first + 4)} <= set(DERIVATIVES)


def test_kernels_keep_out_of_padding_and_within_their_arguments(compiled_device):
    assert check(36, [compiled_device]) == "gradient"
