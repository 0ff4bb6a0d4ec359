import gc
import os
import signal
from functools import partial
from pathlib import Path

import pytest
from ranks import jobs
from sampling import left_out

import mlgraph
from mlgraph.api.devices import Device
from mlgraph.exec.gpu.toolkit import import_cupy
from mlgraph.exec.storage.cache import Cache

ROOT = Path(__file__).parents[1]
DEVICES = "reference,cpu,emulator"


def pytest_addoption(parser):
    parser.addoption("--devices", default=DEVICES, help="the devices that tests run on")
    parser.addoption(
        "--all", action="store_true", help="every case and every row of the op table, not a sample"
    )
    parser.addoption(
        "--twins", metavar="BUILD", help="answer each call through an export: see standalone/twins.py"
    )


def pytest_configure():
    """Nearly all garbage is the IR of a finished compilation, so frequent collections would find nothing."""
    gc.set_threshold(100_000)


@pytest.hookimpl(tryfirst=True)  # before `-k` and `-m`, which would change the sample
def pytest_collection_modifyitems(config, items):
    """Naming a test with `::`, or choosing other devices, also runs every case."""
    named = any("::" in each for each in config.args)
    if config.getoption("all") or config.getoption("devices") != DEVICES or named:
        return
    left = left_out(items)
    config.hook.pytest_deselected(items=[each for each in items if each in left])
    items[:] = [each for each in items if each not in left]


def pytest_collection_finish():
    """What has been imported stays, and no collection need walk it again."""
    gc.collect()
    gc.freeze()


def pytest_generate_tests(metafunc):
    devices = metafunc.config.getoption("devices").split(",")
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", devices)
    if "compiled_device" in metafunc.fixturenames:
        metafunc.parametrize("compiled_device", [each for each in devices if each != "reference"])


@pytest.fixture(autouse=True, scope="session")
def environment(tmp_path_factory):
    """A cache of the run's own, the IR verified at every stage, and this checkout for subprocesses."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLGRAPH_CACHE_DIR", str(shared / "cache"))
        patch.setenv("MLGRAPH_VERIFY", "stages")
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.delenv("MLGRAPH_DEVICE", raising=False)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each subprocess compiles all of mlgraph
        yield


@pytest.fixture(autouse=True)
def verify_every_pass_of_generated_programs(request):
    """They are the likeliest to find a pass that leaves bad IR for the next to mend."""
    if request.path.parent.name == "differential":
        request.getfixturevalue("monkeypatch").setenv("MLGRAPH_VERIFY", "1")


@pytest.fixture(autouse=True, scope="session")
def interruptible():
    """A background job and its children ignore SIGINT, so the tests of Ctrl-C would wait for ever."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture(autouse=True)
def answer_through_exports(pytestconfig):
    if not (build := pytestconfig.getoption("twins")):
        yield
        return
    from standalone.twins import twinned

    with twinned(build):
        yield


@pytest.fixture
def run_all(pytestconfig):
    """For a test that takes its own sample inside one case."""
    return pytestconfig.getoption("all")


@pytest.fixture
def has_tensor_cores(compiled_device):
    return compiled_device != "cpu" and Device(compiled_device, Cache()).describe().has_tensor_cores


@pytest.fixture
def loads(device):
    return partial(mlgraph.loads, device=device)


def count_cards():
    try:
        return import_cupy().cuda.runtime.getDeviceCount()
    except (mlgraph.DeviceError, RuntimeError):
        return 0


@pytest.fixture(autouse=True)
def no_more_ranks_than_cards(request):
    """NCCL wants a card for each rank, so on `gpu` a test that starts more is skipped."""
    params = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    given = [params.get(each) for each in ("device", "compiled_device", "gpu")]
    for device in request.config.getoption("devices").split(","):
        if device.startswith("gpu") and device in given:
            cards = min(count_cards(), 1) if ":" in device else count_cards()
            request.getfixturevalue("monkeypatch").setattr(jobs, "CARDS", cards)


@pytest.fixture(scope="session")
def on_ranks(environment):
    """`on_ranks(count, function, *args)` lists what `function(comm, *args)` gives on so many ranks."""
    pool = jobs.Pool()
    yield pool
    pool.close()
