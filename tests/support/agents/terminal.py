"""A command on a pseudo-terminal, to be read and typed at as a person would."""

import fcntl
import os
import re
import select
import signal
import struct
import subprocess
import termios
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

PATIENCE = 60
_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))")
_WHERE_IS_THE_CURSOR, _TOP_LEFT = b"\x1b[6n", b"\x1b[1;1R"


class Terminal:
    def __init__(self, argv: Sequence[str], env: Mapping[str, str], cwd: Path) -> None:
        self._master, slave = os.openpty()
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", 50, 120, 0, 0))
        self._output = b""
        self._process = subprocess.Popen(
            ["setsid", "--ctty", *argv], env=env, cwd=cwd, stdin=slave, stdout=slave, stderr=slave
        )
        os.close(slave)

    def shows(self, text: str) -> bool:
        """Whether `text` has been drawn. Spaces are ignored, since programs move the cursor instead."""
        return "".join(text.split()) in "".join(self._text().split())

    def expect(self, text: str, pressing: str = "") -> None:
        """Wait for `text`. A CLI drops keys that come too early, so `pressing` is typed at every lull."""
        deadline = time.monotonic() + PATIENCE
        while not self.shows(text):
            assert time.monotonic() < deadline, f"never drew {text!r}:\n{self._text()[-3000:]}"
            if select.select([self._master], [], [], 0.5)[0]:
                assert self._read(), f"ended before it drew {text!r}:\n{self._text()[-3000:]}"
            else:
                self.type(pressing)

    def type(self, keys: str) -> None:
        os.write(self._master, keys.encode())

    def _read(self) -> bytes:
        try:
            data = os.read(self._master, 65536)
        except OSError:
            return b""
        self._output += data
        if _WHERE_IS_THE_CURSOR in data:
            os.write(self._master, _TOP_LEFT)
        return data

    def _text(self) -> str:
        return _ESCAPES.sub("", self._output.decode(errors="replace"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        os.close(self._master)
