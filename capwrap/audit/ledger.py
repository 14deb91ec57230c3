"""Writing a ledger: JSON Lines, each record chained to the one before by its hash.

A record's `hash` is the SHA-256 of its line as it stood before that field was added, and the next record
repeats it as `prev`. So a record vouches for its own bytes, and for everything before it.
"""

import _thread
import json
import os
import stat
import time
from collections.abc import Iterable
from typing import Any

from capwrap.authority.errors import CapwrapError
from capwrap.authority.provenance import digest_bytes

VERSION = 1
GENESIS = "sha256:" + "0" * 64
HASH_FIELD = b',"hash":"'

Entry = tuple[str, dict[str, Any]]  # a record's kind, and its own fields

_encode = json.JSONEncoder(separators=(",", ":")).encode


class Ledger:
    def __init__(self, path: str, session: str, task_id: str, state: str) -> None:
        self.path, self.state = path, state
        self.head = GENESIS
        self._session, self._task_id = session, task_id
        self._seq = self._size = 0
        self._lock = _thread.allocate_lock()
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
            self._fd = os.open(path, flags, 0o600)
        except OSError as error:
            raise CapwrapError(f"cannot write the ledger {path}: {error.strerror}") from None
        if problem := self._claim():
            os.close(self._fd)
            raise CapwrapError(f"cannot write the ledger {path}: {problem}")

    def append(self, entries: Iterable[Entry]) -> None:
        """Write all of the records or none."""
        with self._lock:
            seq, head, lines, now = self._seq, self.head, [], round(time.time(), 6)
            for kind, fields in entries:
                common = {"v": VERSION, "seq": seq, "time": now, "session": self._session, "parent": None}
                common |= {"task_id": self._task_id, "state": self.state, "kind": kind, "prev": head}
                line = _encode(common | fields).encode()
                seq, head = seq + 1, digest_bytes(line)
                lines.append(line[:-1] + HASH_FIELD + head.encode() + b'"}\n')
            self._write(b"".join(lines))
            self._seq, self.head = seq, head

    def close(self) -> None:
        os.close(self._fd)

    def _claim(self) -> str:
        if not stat.S_ISREG(os.fstat(self._fd).st_mode):
            return "it is not a regular file"
        try:
            os.lockf(self._fd, os.F_TLOCK, 0)
        except OSError:
            return "another session is writing it"
        return "it already holds something; a ledger is one session's" if os.fstat(self._fd).st_size else ""

    def _write(self, data: bytes) -> None:
        try:
            if os.fstat(self._fd).st_size != self._size:
                raise CapwrapError(f"the ledger {self.path} was changed by something else")
            written = 0
            while written < len(data):
                written += os.write(self._fd, data[written:])
        except OSError as error:
            try:
                os.ftruncate(self._fd, self._size)  # leave no half record
            except OSError:
                pass
            raise CapwrapError(f"cannot write the ledger {self.path}: {error.strerror}") from None
        self._size += len(data)
