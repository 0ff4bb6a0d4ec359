"""Keeps Ctrl-C from tearing a call: it raises with the state as it was, or the call returns.

Once a call has begun to write its states for good it must return, and Python would raise at once, before the
caller has seen that. So the signal is sent again a moment later, as if the key had been pressed then.
"""

from __future__ import annotations

import signal
import threading
from contextlib import suppress
from typing import Any, Self

DELAY = 0.1  # seconds
_AFTER_COMMIT = "the call had finished by then, so its states have their new values"

# A Ctrl-C that is still to be sent again. It belongs to the process, as signals do. Every call looks here
# first, or a loop of calls could put it off for ever.
postponed: list[threading.Timer] = []


def postpone(error: BaseException) -> None:
    """Takes what a signal's handler raised after a commit. A handler of the user's own is not run twice."""
    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not (is_default and type(error) is KeyboardInterrupt):
        error.add_note(_AFTER_COMMIT)
        raise error
    timer = threading.Timer(DELAY, raise_postponed)
    timer.daemon = True
    postponed.append(timer)
    timer.start()


def raise_postponed() -> None:
    """In the main thread, which a real signal wakes from any wait."""
    with suppress(IndexError):
        postponed.pop().cancel()
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def came_after_commit(error: BaseException) -> bool:
    """Whether the call that a signal's handler ended with this error counts all the same."""
    return _AFTER_COMMIT in getattr(error, "__notes__", ())


class Hold:
    """From `start` to the end of its `with`, Ctrl-C waits. Then it raises, or is postponed if `commits`."""

    def __init__(self, commits: bool = False) -> None:
        self._commits = commits
        self._handler: Any = None
        self._arrived: tuple[Any, ...] = ()

    def start(self) -> Self:
        if threading.current_thread() is threading.main_thread() and callable(
            signal.getsignal(signal.SIGINT)
        ):
            self._handler = signal.signal(signal.SIGINT, self._note)
        return self

    def _note(self, *arguments: Any) -> None:
        self._arrived = arguments

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._handler is None:
            return
        try:
            signal.signal(signal.SIGINT, self._handler)
            if self._arrived:
                self._handler(*self._arrived)
        except BaseException as error:
            if failure or not self._commits:
                raise
            postpone(error)
