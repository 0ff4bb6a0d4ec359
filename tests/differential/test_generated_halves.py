"""A seeded sample of what halves.py draws."""

from halves import check


def test_elementwise_work_on_halves_agrees_with_numpy_to_the_bit(device):
    first = {"cpu": 0, "emulator": 3}.get(device, 6)
    assert all(check(seed, [device]) for seed in range(first, first + 3))
