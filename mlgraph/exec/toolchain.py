"""Compiles source text into shared libraries, through the cache, and loads them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlgraph.errors import CompileError, DeviceError, Error, Place
from mlgraph.exec.cache import Cache, key_of
from mlgraph.exec.host import processor

_INSTALL_HINT = "install a C compiler (apt install gcc g++, or xcode-select --install), or name one in CC"


class Toolchain:
    def __init__(self, cache: Cache, language: str = "c") -> None:
        variable, usual = (
            ("CC", ("cc", "gcc", "clang")) if language == "c" else ("CXX", ("c++", "g++", "clang++"))
        )
        chosen = os.environ.get(variable, "").strip() or next(filter(shutil.which, usual), usual[0])
        try:
            self.command = shlex.split(chosen)
        except ValueError as error:
            raise DeviceError(f"cannot read {variable}={chosen}: {error}") from None
        if not shutil.which(self.command[0]):
            message = f"the {language.upper()} compiler '{self.command[0]}' was not found"
            raise DeviceError(message, hint=_INSTALL_HINT.replace("CC", variable))
        self.cache, self.language = cache, language
        programs = [Path(found).resolve() for word in self.command if (found := shutil.which(word))]
        self.is_clang = sys.platform == "darwin" or any("clang" in each.name for each in programs)
        self.identity = (
            self.command,
            [(str(each), each.stat().st_size, each.stat().st_mtime_ns) for each in programs],
        )

    def start(self, source: str, flags: Sequence[str], user_files: Sequence[str] = ()) -> Build:
        """Begin compiling. An error in a part that `#line` gives to one of `user_files` is the user's."""
        return Build(self, source, flags, user_files)


class Build:
    def __init__(
        self, toolchain: Toolchain, source: str, flags: Sequence[str], user_files: Sequence[str]
    ) -> None:
        self._toolchain, self._user_files = toolchain, user_files
        self._key = key_of("library", source, flags, toolchain.identity, processor().identity)
        self._binary = toolchain.cache.get(self._key)
        self._process: Any = None
        self._owner = os.getpid()
        # The temporary folder may not allow code to run, so the cache's is preferred.
        try:
            self._folder = tempfile.TemporaryDirectory(prefix="build-", dir=toolchain.cache.directory)
        except OSError:
            self._folder = tempfile.TemporaryDirectory(prefix="mlgraph-")
        self._output = Path(self._folder.name, f"{self._key}.so")
        if self._binary is None:
            import subprocess

            text = Path(self._folder.name, "source.c" if toolchain.language == "c" else "source.cpp")
            text.write_text(source, encoding="utf-8", errors="surrogateescape")
            command = [
                *toolchain.command,
                "-shared",
                "-fPIC",
                "-pipe",
                text.name,
                "-o",
                self._output.name,
                *flags,
            ]
            if sys.platform == "darwin":
                command += ["-undefined", "dynamic_lookup"]
            environment = os.environ | {"LC_ALL": "C"}
            try:
                self._process = subprocess.Popen(
                    command, cwd=self._folder.name, env=environment, stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                )  # fmt: skip
            except OSError as error:
                raise DeviceError(f"cannot run {command[0]}: {error.strerror}", hint=_INSTALL_HINT) from None

    @property
    def is_usable(self) -> bool:
        """A forked child cannot wait for its parent's compiler."""
        return self._owner == os.getpid()

    def load(self, loader: type[ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
        with self._folder:
            if self._binary is None:
                log = self._process.communicate()[0].decode(errors="replace")
                if self._process.returncode or not self._output.exists():
                    raise diagnose(log, self._user_files, " ".join(self._toolchain.command))
            else:
                self._output.write_bytes(self._binary)
            try:
                library = loader(str(self._output))
            except OSError as error:
                raise DeviceError(f"cannot load the compiled code: {error}", hint=_INSTALL_HINT) from None
            if self._binary is None:
                self._toolchain.cache.put(self._key, self._output.read_bytes())
            return library

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            if self._process and self._process.returncode is None and self.is_usable:
                self._process.communicate()
            if self.is_usable:
                self._folder.cleanup()
            else:
                self._folder._finalizer.detach()  # type: ignore[attr-defined]


def diagnose(log: str, user_files: Sequence[str], compiler: str) -> Error:
    """A compiler's log as the user's error, if it is in a custom kernel, and else as the device's."""
    pattern = r"^(.+?)(?::(\d+):(?:(\d+):)?|\((\d+)\):) (?:fatal |catastrophic )?error[^:\n]*: (.*)$"
    for match in re.finditer(pattern, log, re.MULTILINE):
        if match[1] in user_files:
            return CompileError(
                f"in a kernel's body: {match[5]}",
                Place(match[1], int(match[2] or match[4]), int(match[3] or 1)),
            )
    detail = "\n".join(f"    {line}" for line in log.strip().splitlines()[:12])
    return DeviceError(
        f"the compiler '{compiler}' failed" + f":\n{detail}" * bool(detail), hint=_INSTALL_HINT
    )
