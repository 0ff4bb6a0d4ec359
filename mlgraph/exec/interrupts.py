"""Keeps Ctrl-C from tearing a call: it raises with the state as it was, or the call returns.

Once a call has begun to write its states for good it must return, and Python would raise at once, before the
caller has seen that. So the signal is sent again a moment later, as if the key had been pressed then.
"""

from __future__ import annotations

import signal
import threading
from contextlib import ExitStack, suppress
from typing import Any, Self

DELAY = 0.1  # seconds
# Those that stop a job, warn it, or time it out.
_HELD = [getattr(signal, "SIG" + name) for name in ("INT", "TERM", "HUP", "ALRM", "USR1", "USR2", "XCPU")]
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
    """From `start` on, signals' handlers wait for `run_handlers`, or for the end of its `with`.

    What they raise at the end is postponed if `commits`.
    """

    def __init__(self, commits: bool = False) -> None:
        self.arrived: dict[int, object] = {}  # each signal, and the frame that it came in
        self._commits = commits
        self._handlers: dict[int, Any] = {}
        self._is_holding = False

    def start(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._is_holding = True
            try:
                for number in _HELD:
                    if callable(handler := signal.getsignal(number)):
                        self._handlers[number] = handler
                        signal.signal(number, self._note)
            except BaseException:  # from a handler that was not yet held
                self._stop()
                raise
        return self

    def _stop(self) -> None:
        """Ctrl-C is the first to be held and the last to be let go, so it cannot cut this short."""
        try:
            for number, handler in reversed(self._handlers.items()):
                if signal.getsignal(number) == self._note:  # or else a handler has put another there
                    signal.signal(number, handler)
        finally:
            self._is_holding = False

    def run_handlers(self) -> None:
        """All that wait, even if one raises. Each can be interrupted in its turn."""
        was_holding = self._is_holding
        try:
            with ExitStack() as handlers:
                while self.arrived:
                    handlers.callback(self._note, *self.arrived.popitem())
                self._is_holding = False
        finally:
            self._is_holding = was_holding

    def _note(self, number: int, frame: object) -> None:
        if self._is_holding:
            self.arrived[number] = frame
        else:
            self._handlers[number](number, frame)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            self._stop()
            if self.arrived:
                self.run_handlers()
        except BaseException as error:
            if failure or not self._commits:
                raise
            postpone(error)
