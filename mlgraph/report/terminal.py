"""Messages on standard error. Rich is imported only to draw on a terminal."""

from __future__ import annotations

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from mlgraph.core.errors import Error

if TYPE_CHECKING:
    from rich.console import Console, RenderableType


def is_terminal(stream: Any) -> bool:
    try:
        return bool(stream.isatty()) and os.environ.get("TERM") != "dumb"
    except (AttributeError, ValueError):  # there is no stream, or it is closed
        return False


def console_for(stream: Any) -> Console:
    from rich.console import Console

    colours: Any = None if os.environ.get("NO_COLOR") else "auto"
    return Console(file=stream, color_system=colours, markup=False, highlight=False, emoji=False)


def notice(text: str) -> None:
    if not is_terminal(sys.stderr) or not re.search(r"\b(error|warning):", text):
        print(text, file=sys.stderr, flush=True)
        return
    from rich.text import Text

    styled = Text(text)
    styled.highlight_regex(r"\A.*", "bold")
    for pattern, style in (
        (r"\berror:|(?m:\^$)", "bold red"),
        (r"\bwarning:", "yellow"),
        (r"  hint:", "cyan"),
    ):
        styled.highlight_regex(pattern, style)
    console_for(sys.stderr).print(styled, soft_wrap=True)


def print_error(error: Error) -> None:
    notice(str(error) if error.place else f"error: {error}")


def print_warning(message: str) -> None:
    place = re.match(r".+?:\d+:\d+: ", message)
    notice(f"{place[0]}warning: {message[place.end() :]}" if place else f"warning: {message}")


@contextmanager
def in_background(report: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run `report(finished)` on a thread during the work. It must return soon after the event is set."""
    finished = threading.Event()
    reporter = threading.Thread(target=report, args=[finished], name="mlgraph progress", daemon=True)
    reporter.start()
    try:
        yield
    finally:
        finished.set()
        reporter.join()


@contextmanager
def shown_if_slow(picture: Callable[[float], RenderableType], delay: float) -> Iterator[None]:
    """On a terminal, keep drawing `picture(seconds so far)` once the work has taken `delay` seconds."""
    stream = sys.stderr
    if not is_terminal(stream):
        yield
        return
    start = time.monotonic()

    def draw(finished: threading.Event) -> None:
        if finished.wait(delay):
            return
        from rich.live import Live

        with Live(
            console=console_for(stream), auto_refresh=False, transient=True, redirect_stdout=False
        ) as live:
            while not finished.is_set():
                live.update(picture(time.monotonic() - start), refresh=True)
                finished.wait(0.1)

    with in_background(draw):
        yield


def counted(number: int, noun: str) -> str:
    """`1 launch`, `2 launches`."""
    if number == 1:
        return f"1 {noun}"
    plural = noun + "es" if noun.endswith(("ch", "ss")) else re.sub("y$", "ie", noun) + "s"
    return f"{number:,} {plural}"


def readable_seconds(seconds: float) -> str:
    if seconds >= 99.95:
        return f"{seconds:,.0f} s"
    unit, scale = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("us", 1e6)
    return f"{seconds * scale:.3g} {unit}"
