"""Repeats a call, with a progress bar, until it is done or asked to stop."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from mlgraph.cli.output import leaves
from mlgraph.cli.stops import Phase, Stops
from mlgraph.exec.interrupts import came_after_commit
from mlgraph.report.terminal import in_background, is_terminal, notice, readable_seconds, shown_if_slow

if TYPE_CHECKING:
    from rich.console import RenderableType

_BAR_DELAY = 0.5  # seconds
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 60.0  # seconds, between two lines of progress


class Steps:
    def __init__(self, call: Callable[[], Any], count: int, stops: Stops) -> None:
        self._call, self.count, self._stops = call, count, stops
        self.done = 0
        self.latest: Any = None

    def run(self, save: Callable[[], None], interval: int | None, logs: bool = False) -> None:
        """`save` is called after each `interval` steps, if more are to come.

        With `logs`, progress that has no terminal to go to is written as lines.
        """
        call, stops = self._call, self._stops
        stops.phase = Phase.STEPPING
        is_logged = logs and not is_terminal(sys.stderr)
        with (
            in_background(self._log) if is_logged else shown_if_slow(self._picture, _BAR_DELAY),
            suppress(KeyboardInterrupt),
        ):
            try:
                while self.done < self.count and stops.received is None:
                    try:
                        self.latest = call()
                    except KeyboardInterrupt as stop:
                        if not came_after_commit(stop):  # or else the other ranks count this step too
                            raise
                    self.done += 1
                    if interval and self.done % interval == 0 and self.done < self.count:
                        stops.phase = Phase.SAVING
                        save()
                        stops.phase = Phase.STEPPING
            finally:
                stops.phase = Phase.SAVING

    def _log(self, finished: threading.Event) -> None:
        """Soon at first, for whoever is watching, and then seldom, for whoever reads the log."""
        start, pause = time.monotonic(), _FIRST_PAUSE
        while not finished.wait(pause):
            notice(self._line(time.monotonic() - start))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _line(self, seconds: float) -> str:
        done = self.done
        scalars = [each for _, each in leaves(self.latest) if isinstance(each, np.ndarray) and each.size == 1]
        words = [f"step {done:,}/{self.count:,}", *(f"{each.item():.6g}" for each in scalars[:4])]
        if done:
            left = seconds / done * (self.count - done)
            words.append(
                f"{readable_seconds(seconds / done)} a step, {left // 60:.0f}:{left % 60:02.0f} left"
            )
        return "  ".join(words)

    def _picture(self, seconds: float) -> RenderableType:
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        row = Table.grid(padding=(0, 2))
        row.add_column(max_width=24)
        row.add_column(no_wrap=True)
        row.add_row(ProgressBar(self.count, self.done), self._line(seconds))
        return row
