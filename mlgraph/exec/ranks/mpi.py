"""Keeps the ranks of an MPI communicator in step, so that a fault on one is an error on all, and not a hang.

Whatever ranks do together is an *activity*: a load, a call, a save, or the end of the process. Before any
data moves, and once more before an activity takes effect, they hold a *meeting*: a maximum over five numbers.

    key, -key, has failed, vote, -vote          where the key digests the activity and the place in it

So every rank learns at once whether all are at the same place. A rank that fails, for whatever reason, goes
to exactly one more meeting, which is whichever the others hold next. After a meeting that *splits*, they all
swap reports, and raise the same error. That leaves them in step for the next activity.

A rank that has failed and waits long sends the others an *alarm*, an empty message that long work looks for.

The CPU's runtime holds the same meetings from C, in exec/cpu/runtime/collectives.c.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import numpy as np
from mpi4py import MPI

from mlgraph.core.errors import InputError
from mlgraph.exec.interrupts import Hold
from mlgraph.exec.ranks.group import AbandonedError, Group
from mlgraph.exec.ranks.messages import Exchange, complete, gathered, wait_until
from mlgraph.exec.ranks.neighbours import Neighbours
from mlgraph.exec.ranks.verdicts import ENDING, Report, ended, fault_of, verdict

T = TypeVar("T")

CONCLUDED, OPEN, SPLIT = range(3)  # as in collectives.c
_END = "the end"  # the site of the last meeting, whose tag is 0
_ALARM_SECONDS = 0.1  # that a rank which has failed waits, before it calls the others out of their work
_LAST_CALL_SECONDS = 10  # that the end of the process waits for a daemon thread's call
LATEST_INTERRUPT = 0.1  # seconds after another rank's, that this rank's counts as the same Ctrl-C


class Progress(ctypes.Structure):
    """How the present activity stands, as in collectives.c."""

    _fields_ = (
        ("activity", ctypes.c_int64),
        ("state", ctypes.c_int64),
        ("site", ctypes.c_char_p),
        ("tag", ctypes.c_int64),
    )


class MpiGroup(Group):
    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = comm.Dup()  # so that no message of the user's is taken for one of ours
        self.comm.Set_errhandler(MPI.ERRORS_ARE_FATAL)  # C cannot raise, and the others must not wait
        self.rank, self.size = comm.rank, comm.size
        self.progress = Progress()
        self.models = 0  # loaded so far
        self._lock = threading.RLock()
        self._activity = ""
        self._is_busy = False
        self._ended: Report | None = None  # of a rank that has left for good
        self._alarms: list[MPI.Request] = []
        self._process = os.getpid()
        self._last_thread: int | None = None  # the one that has said farewell
        self._neighbours = Neighbours(self.comm)
        self.local_rank = self._neighbours.rank

    def cores(self) -> int:
        return self._neighbours.share_of_cores()

    def together(self, activity: str, work: Callable[[], T], outlasts_calls: bool = False) -> T:
        with self._lock:
            self._require_usable()
            try:
                self._is_busy = True
                self._begin(activity)
                while outlasts_calls and not self._have_all_come():
                    self._begin(activity)
                result = work()
                self.conclude()
                return result
            except BaseException as error:
                if self.progress.state == CONCLUDED:
                    raise
                with Hold().start() as signals:
                    reports = self._settle(error, signals)
                    self._await_own_interrupt(reports, signals)
                    raise self._verdict(reports, error) from error.__cause__
            finally:
                self._is_busy = False

    def meet(self, site: str, tag: int, vote: int = 0) -> bool:
        with Hold().start():
            return self._meet(site, tag, vote)

    def share(self, value: T, site: str = "", tag: int = 1) -> list[T]:
        with Hold().start():
            self._meet(site, tag)
            return complete(gathered(self.comm, value))

    def hand_over(self, memory: memoryview, sender: int, site: str) -> None:
        with Hold().start():
            self._meet(site, 1)
            if self.rank == sender != 0:
                wait_until(self.comm.Isend(memory, 0).Test)
            elif self.rank == 0 != sender:
                wait_until(self.comm.Irecv(memory, sender).Test)

    def conclude(self) -> None:
        if self.progress.state != CONCLUDED:
            with Hold(commits=True).start():
                self._meet(_END, 0)
                self.progress.state = CONCLUDED

    def heed_alarms(self) -> None:
        if self.comm.Iprobe():
            raise AbandonedError

    def abort(self, error: BaseException) -> NoReturn:
        message = f"rank {self.rank} ends the job, since the others cannot be told of its fault: {error}"
        print(message, file=sys.stderr, flush=True)
        self.comm.Abort(1)

    def farewell(self) -> Exchange[None]:
        """Tell the ranks that this process is ending."""
        self._last_thread = threading.get_ident()
        if self._process != os.getpid() or not self._lock.acquire(timeout=_LAST_CALL_SECONDS):
            return
        self._lock.release()
        if self._is_busy:
            return
        self._settle_the_last()
        if self._ended:
            return
        self._begin(ENDING)
        request, words = self._post(0, False)
        yield request
        if not _agree(words):
            yield from self._swap_reports(AbandonedError(), getattr(sys, "last_value", None))
        self.progress.state = CONCLUDED

    def _require_usable(self) -> None:
        if self._process != os.getpid() or MPI.Is_finalized():
            cause = "MPI has been finalised" if self._process == os.getpid() else "this process is a fork"
            raise InputError(
                f"{cause}, so it cannot reach the other ranks", hint="load a model without comm="
            )
        if self._last_thread not in (None, threading.get_ident()):
            raise SystemExit  # which ends a daemon thread quietly, before MPI goes from under it
        if self._is_busy:
            raise InputError(
                f"a signal's handler needs the other ranks, while this one is {self._activity}",
                hint="let the handler set a flag, and act on it between two calls",
            )

    def _settle_the_last(self) -> None:
        """A second Ctrl-C may have cut an activity short before the others had heard of the first."""
        if self.progress.state != CONCLUDED:
            with Hold().start() as signals:
                self._settle(KeyboardInterrupt(), signals)

    def _begin(self, activity: str) -> None:
        self._settle_the_last()
        if self._ended:
            raise ended(self._ended)
        self._activity = activity
        self.progress.activity, self.progress.site = zlib.crc32(activity.encode(errors="replace")) >> 1, b""
        self.progress.state = OPEN

    def _have_all_come(self) -> bool:
        """Ctrl-C finds some ranks in a call and some between two. They must all get to save afterwards."""
        handled = sys.exception()
        with Hold().start() as signals:
            try:
                self._meet("its start", 1)
                return True
            except AbandonedError as error:
                reports = self._settle(error, signals, handled)
        are_stopping = any(each.handles or each.is_interrupted for each in reports)
        if self._ended or not are_stopping:
            raise verdict(reports)
        return False

    def _meet(self, site: str, tag: int, vote: int = 0) -> bool:
        request, words = self._post(tag, False, vote)
        wait_until(request.Test)
        if not _agree(words):
            self.progress.site, self.progress.tag = site.encode(errors="replace"), tag
            self.progress.state = SPLIT
            raise AbandonedError
        return bool(words[3] == -words[4])

    def _post(self, tag: int, has_failed: bool, vote: int = 0) -> tuple[MPI.Request, Any]:
        key = self.progress.activity << 32 | tag
        words = np.array([key, -key, has_failed, vote, -vote], np.int64)
        return self.comm.Iallreduce(MPI.IN_PLACE, [words, MPI.INT64_T], MPI.MAX), words

    def _settle(
        self, error: BaseException, signals: Hold, handled: BaseException | None = None
    ) -> list[Report]:
        """Go to the meeting that is owed, if there is one, and then swap reports."""
        if self.progress.state == OPEN:
            request, _ = self._post(0, True)
            deadline = time.monotonic() + _ALARM_SECONDS
            wait_until(lambda: request.Test() or time.monotonic() > deadline)
            if not request.Test() and not isinstance(error, AbandonedError):
                self._alarms = [self.comm.Isend(b"", each) for each in range(self.size) if each != self.rank]
            wait_until(request.Test)
            self.progress.state = SPLIT
        try:
            signals.run_handlers()  # a Ctrl-C that came while this rank waited is part of the same fault
        except KeyboardInterrupt as interrupt:
            error = interrupt
        except BaseException:
            complete(self._swap_reports(error, handled))
            raise
        return complete(self._swap_reports(error, handled))

    def _swap_reports(self, error: BaseException, handled: BaseException | None) -> Exchange[list[Report]]:
        site = self.progress.site.decode(errors="replace"), self.progress.tag
        fault = None if isinstance(error, AbandonedError) else fault_of(error)
        cause = None if handled is None else fault_of(handled)
        own = Report(self.rank, self._activity, *site, fault, cause, bool(self._alarms))
        reports = yield from gathered(self.comm, own)
        for each in reports:
            if each.has_sent_alarms and each.rank != self.rank:
                yield self.comm.Irecv(bytearray(), each.rank)
        yield from self._alarms
        self._alarms, self.progress.state = [], CONCLUDED
        self._ended = next((each for each in reports if each.activity == ENDING), None)
        return reports

    def _await_own_interrupt(self, reports: list[Report], signals: Hold) -> None:
        """A launcher hands Ctrl-C to each rank in turn. A late one must not stop the save that follows."""
        if not reports[self.rank].is_interrupted and any(each.is_interrupted for each in reports):
            time.sleep(LATEST_INTERRUPT)
            with suppress(KeyboardInterrupt):
                signals.run_handlers()

    def _verdict(self, reports: list[Report], error: BaseException) -> BaseException:
        """A rank keeps an exception that is none of ours, since its code may be waiting for just that."""
        own = reports[self.rank].fault
        if own and own.is_foreign:
            error.add_note(f"this was on rank {self.rank}, and the other ranks have stopped too")
            return error
        return verdict(reports).with_traceback(error.__traceback__)


def _agree(words: Any) -> bool:
    return bool(words[0] == -words[1] and not words[2])
