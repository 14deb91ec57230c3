"""Server-sent events, from chunks of a stream. No I/O."""

import re
from collections.abc import Iterator

from capwrap.brokers.mcp.contract import MAX_MESSAGE
from capwrap.brokers.mcp.pipes import LineTooLong

_LINE_BREAK = re.compile(rb"\r\n?")


class EventStream:
    """`last_id` and `retry_seconds` say how to resume the stream once it has broken off."""

    def __init__(self) -> None:
        self.last_id, self.retry_seconds = b"", 1.0
        self.restart()

    def restart(self) -> None:
        """Drop an event that was not finished."""
        self._line, self._data = bytearray(), bytearray()
        self._kind, self._id = b"", self.last_id
        self._after_return, self._at_start = False, True

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        """The data of each message event that this chunk completes."""
        if self._after_return:
            chunk = chunk.removeprefix(b"\n")
        self._after_return = chunk.endswith(b"\r")
        *whole, rest = _LINE_BREAK.sub(b"\n", chunk).split(b"\n")
        for end in whole:
            line = b"".join((self._line, end))
            self._line.clear()
            if self._at_start:
                line, self._at_start = line.removeprefix(b"\xef\xbb\xbf"), False
            if line:
                self._field(line)
            elif data := self._dispatch():
                yield data
        self._line += rest
        if len(self._line) + len(self._data) > MAX_MESSAGE:
            raise LineTooLong

    def _field(self, line: bytes) -> None:
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            self._data += value + b"\n"
        elif name == b"event":
            self._kind = value
        elif name == b"id" and b"\0" not in value:
            self._id = value
        elif name == b"retry" and value.isdigit() and len(value) < 10:
            self.retry_seconds = int(value) / 1000

    def _dispatch(self) -> bytes:
        data = bytes(self._data).strip() if self._kind in (b"", b"message") else b""
        self._data.clear()
        self._kind, self.last_id = b"", self._id
        return data
