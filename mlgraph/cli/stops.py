"""The signals that ask `mlgraph run` to stop, and what each does in each phase of the run."""

from __future__ import annotations

import _thread
import os
import select
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto

from mlgraph.report.terminal import is_terminal

_ORDERS = (signal.SIGINT, signal.SIGTERM)
# A closed terminal, and how batch systems announce the end of a job. `nohup` ignores the first.
_WARNINGS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
_PATIENCE = 0.5  # seconds, before a slow step is abandoned


class Phase(Enum):
    PREPARING = auto()  # there is nothing to lose, so a signal raises KeyboardInterrupt at once
    STEPPING = auto()  # it does so only if the step is slow to end. Either way the state is whole
    SAVING = auto()  # it is only noted


class Stops:
    def __init__(self) -> None:
        self.phase = Phase.PREPARING
        self.received: int | None = None  # the first signal
        self.before_forced_exit: Callable[[], None] = lambda: None
        self._is_overdue = False
        self._ended = threading.Event()

    @contextmanager
    def listening(self, has_work_to_save: bool) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        unclaimed = [each for each in _WARNINGS if signal.getsignal(each) == signal.SIG_DFL]
        numbers = [*_ORDERS, *(unclaimed if has_work_to_save else ())]
        # Python's handlers wait for native code to return, so a thread listens for the signals too.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        listener = threading.Thread(target=self._listen, args=[reader, numbers], daemon=True)
        listener.start()
        previous = signal.set_wakeup_fd(writer)
        handlers = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            self.phase = Phase.SAVING
            self._ended.set()
            signal.set_wakeup_fd(previous)
            os.close(writer)
            listener.join()
            os.close(reader)
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _handle(self, number: int, _: object) -> None:
        is_first, self.received = self.received is None, self.received or number
        abandons = self._is_overdue and number == signal.SIGINT and self.phase is not Phase.SAVING
        if abandons or (self.phase is Phase.PREPARING and is_first):
            self._is_overdue = False
            raise KeyboardInterrupt

    def _listen(self, pipe: int, numbers: list[signal.Signals]) -> None:
        arrivals = (byte[0] for byte in iter(lambda: os.read(pipe, 1), b""))
        first = next((each for each in arrivals if each in numbers), None)
        if first is None or self._ended.wait(_PATIENCE):
            return
        self.received, self._is_overdue = self.received or first, True
        _thread.interrupt_main()  # as SIGINT, which a call holds back while it writes its states
        if self._ended.wait(_PATIENCE):
            return
        # These are no second request: `timeout` and a closing terminal each send one signal twice.
        while select.select([pipe], [], [], 0)[0] and os.read(pipe, 64):
            pass
        if self.phase is Phase.SAVING:
            print("still saving", file=sys.stderr)
        else:
            print("still stopping; press Ctrl-C again to end at once, saving nothing", file=sys.stderr)
        for number in arrivals:
            if number in _ORDERS and self.phase is not Phase.SAVING:
                self._force_exit(number)

    def _force_exit(self, number: int) -> None:
        self.before_forced_exit()
        if is_terminal(sys.__stderr__):
            with suppress(OSError):
                os.write(2, b"\x1b[?25h\n")  # the bar has hidden the cursor
        os._exit(128 + number)
