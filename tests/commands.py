"""Ways to run the command line: in this process, in another, or on a terminal."""

import contextlib
import fcntl
import io
import os
import pty
import select
import shlex
import struct
import subprocess
import sys
import termios
from typing import NamedTuple

from mlgraph.cli import main


class Done(NamedTuple):
    status: int
    out: str
    err: str


def mlgraph(line):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(shlex.split(line))
    return Done(status, out.getvalue(), err.getvalue())


def succeeds(line):
    done = mlgraph(line)
    assert done.status == 0, done.err
    return done.out


def words_of(line):
    return [sys.executable, "-m", "mlgraph", *shlex.split(line)]


def in_new_process(line, text=None, **variables):
    done = subprocess.run(
        words_of(line), input=text, capture_output=True, text=True, env=os.environ | variables
    )
    return Done(done.returncode, done.stdout, done.stderr)


class Terminal:
    """A process whose output goes to a terminal."""

    def __init__(self, words, columns=100, **variables):
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        environment = {
            name: value for name, value in os.environ.items() if name not in ("NO_COLOR", "COLUMNS")
        }
        environment |= {"TERM": "xterm", **variables}
        self.process = subprocess.Popen(words, stdin=slave, stdout=slave, stderr=slave, env=environment)
        os.close(slave)
        self._data = b""

    def read_until(self, text=None):
        """All the output so far, once it holds `text` or has ended."""
        with contextlib.suppress(OSError):
            while text is None or text.encode() not in self._data:
                assert select.select([self._master], [], [], 120)[0], self._data
                if not (data := os.read(self._master, 1 << 16)):
                    break
                self._data += data
        return self._data.decode(errors="replace").replace("\r\n", "\n")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
