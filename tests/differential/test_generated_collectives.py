"""A seeded sample of what collectives.py draws, against NumPy."""

import random

from collectives import check
from rank_programs import CONSTRUCTS, Program

SEEDS = 58, 5, 60


def test_the_sample_draws_every_construct():
    assert {kind for seed in SEEDS for kind in Program(random.Random(seed)).plan} >= {*CONSTRUCTS, "state"}


def test_programs_on_several_ranks_agree_with_numpy(on_ranks, device):
    """Compiling is slow, so `cpu` and `emulator` take half each."""
    for seed in SEEDS[device == "emulator" :: 2] if device in ("cpu", "emulator") else SEEDS:
        assert check(seed, [device], on_ranks) == "against NumPy", f"seed {seed}"
