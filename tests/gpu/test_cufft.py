"""Transforms on `gpu`, with stand-ins for CuPy and cuFFT in place of a card."""

import numpy as np
import pytest
from test_cupy_calls import fakes, logged, machine  # noqa: F401

import mlgraph

X = np.random.default_rng(0).normal(size=(5, 3, 21))


@pytest.fixture
def cufft(machine, monkeypatch):  # noqa: F811
    library = fakes.FakeCufft(machine)
    monkeypatch.setattr("mlgraph.exec.gpu.cufft.open_library", lambda name: library)
    return library


def test_a_batch_goes_through_in_shares_and_in_a_graph(machine, cufft, monkeypatch):  # noqa: F811
    monkeypatch.setattr("mlgraph.transforms.implement.cufft.MOST_WORK_BYTES", 0)
    model = mlgraph.loads("graph f(x) { z = ifft2(rfft(x, 40))\nreturn z, irfft2(z, [3, 41]) }", device="gpu")
    z = np.fft.ifft2(np.fft.rfft(X, 40))
    for _ in range(3):
        for actual, right in zip(model.f(X), (z, np.fft.irfft2(z, [3, 41]))):
            np.testing.assert_allclose(actual, right, atol=1e-13)
    assert sorted(plan.shape[0] for plan in cufft.plans) == [1, 1, 1, 2, 2, 2]
    assert logged(machine, "fft")[-1] == logged(machine, "capture")[0]


def test_a_plan_that_outgrows_its_workspace_is_refused(cufft):
    cufft.work_per_point = 1000
    with pytest.raises(mlgraph.DeviceError, match=r"(?s)cuFFT needs .* bytes.*use-cufft"):
        mlgraph.loads("graph f(x) { return rfft(x) }", device="gpu").f(X)
