"""A seeded sample of generated programs. compare.py runs as many as you like."""

import pytest
from compare import check
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st


@pytest.mark.parametrize("batch", range(3))
def test_devices_agree_with_numpy(batch, pytestconfig):
    devices = [each for each in pytestconfig.getoption("devices").split(",") if each != "reference"]

    @seed(batch)
    @settings(max_examples=20, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.randoms(use_true_random=batch > 0))
    def run(chooser):
        check(chooser, devices)

    run()
