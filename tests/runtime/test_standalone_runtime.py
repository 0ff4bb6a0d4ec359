"""The CPU runtime's parts: each compiles alone, and all but the binding run in a program with no Python."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from mlgraph.exec.cpu import runtime

FOLDER = Path(runtime.__file__).parent
FILES = sorted(FOLDER.glob("*.[ch]"))
TABLE = np.arange(32).reshape(8, 4)


@pytest.fixture(scope="module")
def standalone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standalone")
    sources = [*FOLDER.glob("*.c"), Path(__file__).with_name("standalone.c")]
    subprocess.run(["cc", "-c", "-Wall", "-Werror", "-I", FOLDER, *sources], cwd=folder, check=True)
    objects = [each for each in folder.glob("*.o") if each.name != "binding.o"]
    subprocess.run(["cc", "-pthread", *objects, "-o", "standalone"], cwd=folder, check=True)

    def run(threads=3, count=0, limit=2**60, polls=0):
        command = [folder / "standalone", *map(str, (threads, count, limit, polls))]
        *polled, status, x, table = subprocess.check_output(command, text=True, timeout=60).splitlines()
        return polled, status, np.float32(x.split()), np.float32(table.split()).reshape(TABLE.shape)

    return run


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("count", [0, 11, 100])
def test_a_c_program_runs_a_loop_of_kernels_with_several_tasks(standalone, threads, count):
    x, table = np.zeros(1000, np.float32), TABLE.copy()
    for i in range(count):
        x = x / 2 + np.arange(1000, dtype=np.float32)
        table[i % 8] += 1
    _, status, our_x, our_table = standalone(threads, count)
    assert status == "committed"
    assert_array_equal(our_x, x)
    assert_array_equal(our_table, table)


@pytest.mark.parametrize("limit", [11, 50], ids=["rows", "whole"])
def test_a_failed_check_leaves_its_state_as_it_was(standalone, limit):
    _, status, x, table = standalone(count=100, limit=limit)
    assert status == "failed" and x.any()
    assert_array_equal(table, TABLE)


def test_its_poll_sees_the_old_state_and_stops_the_run(standalone):
    polled, status, _, table = standalone(count=2**60, polls=2)
    assert (polled, status) == ([f"poll {TABLE.sum()}"] * 2, "interrupted")
    assert_array_equal(table, TABLE)


def test_only_the_platform_layer_includes_a_system_header():
    assert [each.name for each in FILES if "#include <" in each.read_text()] == ["platform.c"]


def test_the_text_that_is_built_and_cached_holds_every_file():
    source = runtime.runtime_source() + runtime.collectives_source()
    assert '#include "' not in source
    assert all(re.sub(r'#include ".*', "", each.read_text()) in source for each in FILES)
