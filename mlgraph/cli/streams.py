"""Standard output and standard error, whose readers may go away at any time."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Within this, a message that cannot be written is dropped: it must never cost a run its work."""
    sys.stdout, sys.stderr = sys.stdout or io.StringIO(), sys.stderr or io.StringIO()  # None if closed
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a name in any script must not stop a message
            stream.reconfigure(errors="backslashreplace")
    try:
        with redirect_stderr(cast(TextIO, _Forgiving(sys.stderr))):
            yield
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:  # Python would try the stream again as it exits, and change the exit status
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def muted_streams() -> Iterator[None]:
    """For every rank but the first."""
    with (
        open(os.devnull, "w", errors="ignore") as nowhere,
        redirect_stdout(nowhere),
        redirect_stderr(nowhere),
    ):
        yield


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
