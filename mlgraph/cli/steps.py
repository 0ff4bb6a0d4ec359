"""Repeats a call, with a progress bar, until it is done or asked to stop."""

from __future__ import annotations

import _thread
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from mlgraph.cli.output import leaves
from mlgraph.report.terminal import is_terminal, readable_seconds, shown_if_slow

if TYPE_CHECKING:
    from rich.console import RenderableType

_STOPS = (signal.SIGINT, signal.SIGTERM)
_PATIENCE = 0.5  # seconds, before a bar is drawn or a slow step is abandoned


class Steps:
    def __init__(self, call: Callable[[], Any], count: int) -> None:
        self._call, self.count = call, count
        self.done = 0
        self.latest: Any = None
        self.stopped_by: int | None = None  # a signal
        self._is_running = self._is_overdue = False
        self._ending = threading.Lock()

    def run(self) -> None:
        call = self._call
        with shown_if_slow(self._picture, _PATIENCE), suppress(KeyboardInterrupt):
            try:
                self._is_running = True
                while self.done < self.count and self.stopped_by is None:
                    self.latest = call()
                    self.done += 1
            finally:
                with self._ending:
                    self._is_running = False

    @contextmanager
    def stopping_between_steps(self) -> Iterator[None]:
        """Ctrl-C lets a quick step finish, and abandons a slow one. Either way the state is whole."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        # Python's handlers wait for native code to return, so a thread listens for the signals too.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        threading.Thread(target=self._listen, args=[reader], daemon=True).start()
        handlers = {number: signal.signal(number, self._stop) for number in _STOPS}
        previous = signal.set_wakeup_fd(writer)
        try:
            yield
        finally:
            signal.set_wakeup_fd(previous)
            os.close(writer)
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _stop(self, number: int, _: object) -> None:
        self.stopped_by = self.stopped_by or number
        if self._is_overdue and self._is_running:
            self._is_overdue = False
            raise KeyboardInterrupt

    def _listen(self, pipe: int) -> None:
        with open(pipe, "rb", buffering=0) as signals:
            stops = (byte[0] for byte in iter(lambda: signals.read(1), b"") if byte[0] in _STOPS)
            # Tools such as `timeout` send one signal twice, to the process and to its group.
            if next(stops, None) is None or not _discard(signals):
                return
            with self._ending:
                if self._is_running:
                    self._is_overdue = True
                    _thread.interrupt_main()
            if not _discard(signals):
                return
            print("still stopping; press Ctrl-C again to end at once, saving nothing", file=sys.stderr)
            if (number := next(stops, None)) is not None:
                if is_terminal(sys.__stderr__):
                    os.write(2, b"\x1b[?25h\n")  # the bar has hidden the cursor
                os._exit(128 + number)

    def _picture(self, seconds: float) -> RenderableType:
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        done = self.done
        scalars = [each for _, each in leaves(self.latest) if isinstance(each, np.ndarray) and each.size == 1]
        words = [f"step {done:,}/{self.count:,}", *(f"{each.item():.6g}" for each in scalars[:4])]
        if done:
            left = seconds / done * (self.count - done)
            words.append(
                f"{readable_seconds(seconds / done)} a step, {left // 60:.0f}:{left % 60:02.0f} left"
            )
        row = Table.grid(padding=(0, 2))
        row.add_column(max_width=24)
        row.add_column(no_wrap=True)
        row.add_row(ProgressBar(self.count, done), "  ".join(words))
        return row


def _discard(signals: IO[bytes]) -> bool:
    """Wait a moment, and drop the signals that came meanwhile. False if the steps have ended."""
    import select

    threading.Event().wait(_PATIENCE)
    while select.select([signals], [], [], 0)[0]:
        if not signals.read(64):
            return False
    return True
