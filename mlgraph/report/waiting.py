"""Shows what a long compilation is doing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from mlgraph.report.terminal import shown_if_slow

if TYPE_CHECKING:
    from rich.console import RenderableType

PATIENCE = 1.0  # seconds


class Activity:
    def __init__(self, is_quiet: bool = False) -> None:
        self.phase, self._is_quiet = "", is_quiet
        self._subject: str | None = None

    @contextmanager
    def compiling(self, subject: str) -> Iterator[None]:
        """One compilation may start others, which share its line."""
        if self._subject is not None or self._is_quiet:
            yield
            return
        self._subject, self.phase = subject, "starting"
        try:
            with shown_if_slow(self._picture, PATIENCE):
                yield
        finally:
            self._subject = None

    def enter(self, phase: str) -> None:
        self.phase = phase

    def _picture(self, seconds: float) -> RenderableType:
        from rich.text import Text

        words = (f"compiling {self._subject}", "bold"), f": {self.phase}", (f"  {seconds:.1f} s", "dim")
        return Text.assemble(*words, no_wrap=True, overflow="ellipsis")
