"""The limits that Linux's control groups, of version 1 or 2, put on this process.

A limit binds every group below its own. Slurm and systemd set theirs some levels above the process.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

_USUAL_MOUNT = "/sys/fs/cgroup"


def cpu_limits() -> Iterator[int]:
    """Each quota, in cores, rounded up."""
    for version, folder in _groups("cpu"):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        match _positive_numbers(folder, names):
            case [quota, period]:
                yield -(-quota // period)


def memory_limits() -> Iterator[int]:
    for version, folder in _groups("memory"):
        yield from _positive_numbers(folder, ["memory.max" if version == 2 else "memory.limit_in_bytes"])


def _groups(controller: str) -> Iterator[tuple[int, str]]:
    """The version and the folder of each group that holds this process, as far up as can be seen."""
    paths = {1: "/", 2: "/"}
    for line in _text("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths[1 if controllers else 2] = path
    for mount, (version, root) in _mounts(controller).items():
        # A container sees only a subtree, though it may be told its group's whole path.
        below = os.path.relpath(paths[version], root).split("/")
        levels = [] if below[0] in (".", "..") else below
        for depth in range(len(levels) + 1):
            yield version, "/".join([mount, *levels[:depth]])


def _mounts(controller: str) -> dict[str, tuple[int, str]]:
    """For each mount point that may have this controller: its version, and the group that it shows."""
    mounts = {_USUAL_MOUNT: (2, "/"), f"{_USUAL_MOUNT}/{controller}": (1, "/")}
    for line in _text("/proc/self/mountinfo").splitlines():
        mount, is_cgroup, system = line.partition(" - cgroup")
        version = 2 if system.startswith("2") else 1
        if is_cgroup and (version == 2 or controller in system.split()[-1].split(",")):
            root, point = mount.split()[3:5]
            mounts[point] = version, root
    return mounts


def _positive_numbers(folder: str, names: list[str]) -> list[int]:
    """No limit is spelt `max` or -1, or is a missing file."""
    words = [word for name in names for word in _text(f"{folder}/{name}").split()]
    return [int(word) for word in words if word.isdecimal() and int(word)]


def _text(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
