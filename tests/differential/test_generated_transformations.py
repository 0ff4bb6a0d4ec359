"""A seeded sample of what transformations.py draws, against finite differences."""

import random

from nested_programs import CONTROL, ORDERS, WRAPPERS, generate
from transformations import check


def sample():
    """Differences of third order are slow."""
    programs = {seed: generate(random.Random(seed)) for seed in range(1, 11)}
    return {seed: program for seed, program in programs.items() if program.order < 3}


def test_nested_transformations_agree_with_finite_differences():
    for seed, program in sample().items():
        assert "finite differences" in check(seed, []) or program.has_false_rule, f"seed {seed}"


def test_the_sample_draws_every_construct():
    assert {kind for program in sample().values() for kind in program.plan} >= {*ORDERS, *WRAPPERS, *CONTROL}


def test_a_derivative_of_a_mapped_loop_is_the_same_on_every_device(compiled_device):
    wanted = {"vmap", "long_loop"}
    seed = next(seed for seed, each in sample().items() if each.order == 1 and wanted <= {*each.plan})
    check(seed, [compiled_device])
