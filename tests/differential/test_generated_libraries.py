"""A seeded sample of programs that are exported as C libraries. libraries.py runs as many as you like."""

import pytest
from libraries import check


@pytest.mark.parametrize(("seed", "build"), [(10, "native"), (1, "native"), (2, "portable"), (5, "clang")])
@pytest.mark.share(emulator=1 / 2)
def test_an_export_gives_what_the_other_testers_expect(compiled_device, seed, build):
    assert check(seed, [compiled_device], build)[compiled_device.partition(":")[0]]
