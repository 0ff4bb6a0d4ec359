"""The disk cache. An entry is published by a rename, and carries a digest that is checked before any use."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import warnings
from collections.abc import Iterator
from pathlib import Path

from mlgraph.exec.storage.locks import first_or_after
from mlgraph.exec.storage.scratch import sweep

MOST_BYTES = 1 << 30
_DIGEST_BYTES = 32


def key_of(*parts: object) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else repr(part).encode(errors="surrogateescape")
        digest.update(len(data).to_bytes(8))
        digest.update(data)
    return digest.hexdigest()[:40]


def cache_directory() -> Path:
    if chosen := os.environ.get("MLGRAPH_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "mlgraph"


class Cache:
    def __init__(self) -> None:
        # Entries are code, so they go in a folder of their own that only its owner can write to.
        self.directory: Path | None = cache_directory() / f"entries-{os.getuid()}"
        self._owes_sweep = False
        try:
            self.directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.directory.mkdir(mode=0o700, exist_ok=True)
            status = self.directory.stat()
            if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                self._give_up("others can write to it")
            elif status.st_nlink > 2:  # it holds a folder, which is cheaper to learn so than by a listing
                sweep(self.directory)
            else:
                self._owes_sweep = status.st_nlink < 2  # this file system does not count its folders
        except OSError as error:
            self._give_up(error.strerror or str(error))

    def get(self, key: str) -> bytes | None:
        if self.directory is None:
            return None
        try:
            data = (self.directory / key).read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(self.directory / key)
        payload = data[_DIGEST_BYTES:]
        return payload if data[:_DIGEST_BYTES] == _digest(key, payload) else None

    def put(self, key: str, payload: bytes) -> None:
        directory = self.directory
        if directory is None:
            return
        draft = directory / f"{key}.{os.urandom(6).hex()}"
        digest = _digest(key, payload)
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(digest + payload)
            draft.replace(directory / key)
            # Listing a full cache takes longer than a small compilation. With the digest as dice, it happens
            # about once for each 64th of the limit that is written, however many processes write it.
            is_due = int.from_bytes(digest) % (MOST_BYTES // 64) < _DIGEST_BYTES + len(payload)
            if is_due or self._owes_sweep:
                self._owes_sweep = False
                sweep(directory)
            if is_due:
                _trim(directory)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            self._give_up(error.strerror or str(error))

    @contextlib.contextmanager
    def one_process_first(self, key: str) -> Iterator[None]:
        """Of the processes that come here together, one goes first, so the rest find its work done."""
        with contextlib.ExitStack() as turn:
            with contextlib.suppress(OSError):  # then each does the work for itself
                if self.directory:
                    turn.enter_context(first_or_after(self.directory / f"{key}.lock"))
            yield

    def _give_up(self, reason: str) -> None:
        message = (
            f"the cache in {self.directory} is not used: {reason}. Set MLGRAPH_CACHE_DIR to another folder."
        )
        self.directory = None
        warnings.warn(message, stacklevel=1)


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _trim(directory: Path) -> None:
    """Remove the entries that have gone unused for longest, until the rest fit."""
    entries = []
    for entry in os.scandir(directory):
        with contextlib.suppress(OSError):  # another process may be trimming too
            entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    excess = sum(size for _, size, _ in entries) - MOST_BYTES
    for _, size, path in sorted(entries):
        if excess <= 0:
            return
        with contextlib.suppress(OSError):
            os.unlink(path)
        excess -= size
