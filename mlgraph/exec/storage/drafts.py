"""Replaces a file whole or not at all, by writing a draft beside it and renaming that.

A writer locks its draft. So a draft that can be locked has lost its writer, and the next one removes it.
"""

from __future__ import annotations

import fcntl
import os
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from mlgraph.core.errors import InputError

_IDLE_SECONDS = 3600  # after which another host's draft is stale: its lock may not show on this one


@contextmanager
def replacing(path: str | os.PathLike[str], durable: bool = True) -> Iterator[IO[bytes]]:
    """Whatever stops this process, the path holds its old content or all that the block wrote.

    If `durable`, that also holds when the machine stops.
    """
    target = Path(os.path.realpath(path))
    prefix = f".{os.fsdecode(os.fsencode(target.name)[:100])}."
    _remove_stale_drafts(target.parent, prefix)
    try:
        with _locked_draft(target.parent, prefix) as file:
            if target.exists():
                os.chmod(file.name, target.stat().st_mode)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            os.replace(file.name, target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def _locked_draft(folder: Path, prefix: str) -> Iterator[IO[bytes]]:
    while True:
        draft = folder / f"{prefix}{_host_tag()}{os.urandom(4).hex()}.part"
        try:
            with draft.open("xb") as file:
                with suppress(OSError):  # where locks do not work, no draft is taken for stale
                    fcntl.flock(file, fcntl.LOCK_EX)
                if draft.exists():  # or else another writer removed it just before it was locked
                    yield file
                    return
        finally:
            with suppress(OSError):
                draft.unlink()


def _remove_stale_drafts(folder: Path, prefix: str) -> None:
    """A host's tag marks a draft as ours whatever its target, which may never be saved again."""
    pattern = re.compile(rf"(\..+\.[0-9a-f]{{8}}-|{re.escape(prefix)})[0-9a-f]{{8}}\.part")
    with suppress(OSError):
        for name in filter(pattern.fullmatch, os.listdir(folder)):
            with suppress(OSError), (folder / name).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                idle_seconds = time.time() - os.fstat(file.fileno()).st_mtime
                if f".{_host_tag()}" in name or idle_seconds > _IDLE_SECONDS:
                    os.unlink(file.name)


def _host_tag() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}-"
