"""Advisory locks. The system drops them when their process ends, however it ends."""

from __future__ import annotations

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def try_lock(descriptor: int) -> bool | None:
    """Lock an open file until it is closed. False if it is locked already, and None if it cannot be."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # such as Lustre without its `flock` option, or NFS without its lock service
        return None
    return True


@contextmanager
def first_or_after(path: Path) -> Iterator[None]:
    """Hold a lock file, or else wait until its holder is done, and go on without it.

    This kind of lock belongs to a process, so a signal's handler does not wait for the code that it paused.
    """
    with open(path, "a+b") as file:
        is_first = True
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):  # either means that another has it
            is_first = False
        except OSError:
            pass  # nobody can lock it, so each is the first
        if not is_first:
            fcntl.lockf(file, fcntl.LOCK_SH)
            fcntl.lockf(file, fcntl.LOCK_UN)
        try:
            yield
        finally:
            if is_first:
                path.unlink(missing_ok=True)
