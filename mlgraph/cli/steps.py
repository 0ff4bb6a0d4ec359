"""Repeats a call, with a progress bar, until it is done or asked to stop."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from mlgraph.cli.output import leaves
from mlgraph.report.terminal import is_terminal, readable_seconds, shown_if_slow

if TYPE_CHECKING:
    from rich.console import RenderableType

_STOPS = (signal.SIGINT, signal.SIGTERM)
_PATIENCE = 0.5  # seconds, before a bar is drawn or a slow stop is explained


class Steps:
    def __init__(self, call: Callable[[], Any], count: int) -> None:
        self._call, self.count = call, count
        self.done = 0
        self.latest: Any = None
        self.stopped_by: int | None = None  # a signal

    def run(self) -> None:
        call = self._call
        with shown_if_slow(self._picture, _PATIENCE):
            while self.done < self.count and self.stopped_by is None:
                self.latest = call()
                self.done += 1

    @contextmanager
    def stopping_between_steps(self) -> Iterator[None]:
        """Ctrl-C lets the step finish, so that the state is whole. A second one ends the process."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        # Python's handlers wait for native code to return, so a thread listens for the second signal.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        threading.Thread(target=_end_on_second_signal, args=[reader], daemon=True).start()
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
        self.stopped_by = number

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


def _end_on_second_signal(pipe: int) -> None:
    import select

    with open(pipe, "rb", buffering=0) as signals:
        stops = (byte[0] for byte in iter(lambda: signals.read(1), b"") if byte[0] in _STOPS)
        if next(stops, None) is None:
            return
        # Tools such as `timeout` send one signal twice, to the process and to its group.
        threading.Event().wait(_PATIENCE)
        while select.select([signals], [], [], 0)[0]:
            if not signals.read(64):
                return
        print("finishing this step; press Ctrl-C again to stop at once, saving nothing", file=sys.stderr)
        if (number := next(stops, None)) is not None:
            if is_terminal(sys.__stderr__):
                os.write(2, b"\x1b[?25h\n")  # the bar has hidden the cursor
            os._exit(128 + number)
