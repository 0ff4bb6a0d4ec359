"""A model's warnings. Each is given once, at the line that called into this package."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable
from types import FrameType

from mlgraph.core.plan import Remark


class Notices:
    def __init__(self, is_quiet: bool = False) -> None:
        self._is_quiet = is_quiet
        self._given: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._given and not self._is_quiet:
            self._given.add(message)
            warn_at_caller(message)

    def pass_on(self, remarks: Iterable[Remark]) -> None:
        """The warnings among the passes' remarks: one for each subject, at the first place that has it."""
        for remark in remarks:
            if remark.topic == "warning" and remark.subject not in self._given:
                self._given.add(remark.subject)
                self.warn(f"{remark.place}: {remark.subject}; {remark.detail}")


def warn_at_caller(message: str) -> None:
    warnings.warn(message, stacklevel=_levels_to_caller())


def _levels_to_caller() -> int:
    frame: FrameType | None = sys._getframe(1)
    levels = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("mlgraph."):
        frame, levels = frame.f_back, levels + 1
    return levels
