"""What is found out about a machine, from files that stand in for its /proc and /sys."""

import builtins
import os
import subprocess
import sys

import numpy as np
import pytest
from commands import mlgraph

from mlgraph.cli import COMMANDS
from mlgraph.exec import host

GIB = 1 << 30
UNLIMITED = "9223372036854771712"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """One with 64 cores and 256 GiB, whose /proc and /sys hold the given files."""

    def redirected(path, *arguments, open_=open, **options):
        is_faked = str(path).startswith(("/sys/", "/proc/"))
        return open_(f"{tmp_path}{path}" if is_faked else path, *arguments, **options)

    def make(files):
        for name, text in files.items():
            path = tmp_path / name.replace("~", "sys/fs/cgroup").lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
        sizes, sysconf = {"SC_PAGE_SIZE": 4096, "SC_PHYS_PAGES": 256 * GIB // 4096}, os.sysconf
        monkeypatch.setattr(builtins, "open", redirected)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
        monkeypatch.setattr(os, "sysconf", lambda name: sizes.get(name) or sysconf(name))

    return make


MACHINES = {
    "no groups": ({}, 64, 256),
    "a container, version 2": (
        {"/proc/self/cgroup": "0::/", "~/cpu.max": "150000 100000", "~/memory.max": 3 * GIB},
        2, 3,
    ),
    "Slurm, version 2": (
        {
            "/proc/self/cgroup": "0::/slurm/job_7/step_0/task_0",
            "/proc/self/mountinfo": "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw",
            "~/slurm/cpu.max": "400000 100000", "~/slurm/memory.max": 200 * GIB,
            "~/slurm/job_7/cpu.max": "800000 100000", "~/slurm/job_7/memory.max": 16 * GIB,
            "~/slurm/job_7/step_0/task_0/cpu.max": "max 100000",
            "~/slurm/job_7/step_0/task_0/memory.max": "max",
            "~/slurm/job_8/memory.max": GIB,
        },
        4, 16,
    ),
    "Slurm, version 1": (
        {
            "/proc/self/cgroup": "5:cpuset:/other\n4:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/a:b\n0::/",
            "/proc/self/mountinfo": "31 23 0:27 / /sys/groups/c rw - cgroup cgroup rw,cpu,cpuacct\n"
            "32 23 0:28 / /sys/groups/s rw - cgroup cgroup rw,cpuset\n"
            "33 23 0:29 / /sys/groups/m rw - cgroup cgroup rw,memory",
            "/sys/groups/c/cpu.cfs_quota_us": -1, "/sys/groups/c/cpu.cfs_period_us": 100000,
            "/sys/groups/c/a:b/cpu.cfs_quota_us": 300000, "/sys/groups/c/a:b/cpu.cfs_period_us": 50000,
            "/sys/groups/m/slurm/job_7/memory.limit_in_bytes": 8 * GIB,
            "/sys/groups/m/slurm/job_7/step_0/memory.limit_in_bytes": UNLIMITED,
        },
        6, 8,
    ),
    "a group inside a container that is told its whole path, version 1": (
        {
            "/proc/self/cgroup": "4:memory:/docker/abc/inner\n3:cpu:/docker/abc",
            "/proc/self/mountinfo": "31 23 0:27 /docker/abc /sys/fs/cgroup/cpu ro - cgroup cgroup rw,cpu\n"
            "33 23 0:29 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory",
            "~/cpu/cpu.cfs_quota_us": 50000, "~/cpu/cpu.cfs_period_us": 100000,
            "~/memory/memory.limit_in_bytes": 4 * GIB, "~/memory/inner/memory.limit_in_bytes": 2 * GIB,
        },
        1, 2,
    ),
    "limits beyond the machine": (
        {"~/cpu.max": "9900000 100000", "~/memory/memory.limit_in_bytes": UNLIMITED},
        64, 256,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", MACHINES)
def test_the_tightest_limit_of_any_enclosing_group_holds(machine, name):
    files, cores, gibibytes = MACHINES[name]
    machine(files)
    assert (host.core_count(), host.memory_bytes()) == (cores, gibibytes * GIB)


def test_doctor_names_the_limits(machine):
    machine(MACHINES["a container, version 2"][0])
    limit = "(its control group's limit)"
    assert f"may use 2 cores {limit} and 3.22 GB of memory {limit}" in mlgraph("doctor").out


@pytest.mark.parametrize(
    ("found", "width", "registers"),
    [
        (["SSE42"], 16, 16),
        (["AVX", "FMA3", "AVX2"], 32, 16),
        (["AVX2", "AVX512F"], 64, 32),
        (["X86_V3"], 32, 16),
        (["X86_V3", "X86_V4"], 64, 32),
    ],
)
def test_an_intel_mac_gets_its_vector_width(machine, monkeypatch, found, width, registers):
    machine({})
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(["Darwin", "mac", "23", "", "x86_64"]))
    extensions = {"baseline": ["SSE2"], "found": found, "not found": ["AVX512F", "X86_V4"]}
    monkeypatch.setattr(np, "show_config", lambda mode: {"SIMD Extensions": extensions})
    processor = host.processor.__wrapped__()
    assert processor[1:] == (width, registers)
    assert found[-1].lower() in processor.identity


def test_numpy_and_the_system_agree_on_this_processor(machine):
    expected = host.processor()[1:]
    machine({})
    assert host.processor.__wrapped__()[1:] == expected


SENTENCE = "mlgraph needs Linux or macOS, so on Windows install it inside WSL 2"


@pytest.mark.parametrize("line", ["", "--help", *COMMANDS])
def test_on_windows_each_command_says_one_sentence(monkeypatch, line):
    monkeypatch.setattr(sys, "platform", "win32")
    assert mlgraph(line) == (1, "", f"error: {SENTENCE}\n")


def test_on_windows_the_sentence_comes_before_anything_that_it_lacks():
    script = """if True:
        import argparse, os, sys
        sys.platform, sys.modules["fcntl"] = "win32", None
        del os.getuid, os.uname, os.sysconf, os.register_at_fork
        import mlgraph, mlgraph.cli
        for name in ("load", "loads", "from_module", "to_device", "exec"):
            try:
                exec(f"from mlgraph import {name}")
            except mlgraph.DeviceError as error:
                print(error)
        sys.exit(mlgraph.cli.main(["doctor"]))"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (1, f"{SENTENCE}\n" * 5, f"error: {SENTENCE}\n")
