"""What a loaded file is, whatever it is called."""

import os
import stat
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from capwrap.authority.exec_rules import Words, words_of

ET_DYN = 3
PT_DYNAMIC, PT_INTERP = 2, 3
DT_SONAME = 14
_HEAD = 4096
_MOST_READ = 1 << 16
_DEPTH = 6  # how far after an interpreter its script is looked for


class Call(NamedTuple):
    resource: str
    words: Words


class Image(NamedTuple):
    likeness: bytes
    is_loader: bool


class _Script(NamedTuple):
    path: str
    line: list[str]  # as the kernel splits `#!`: the interpreter, and perhaps one more word


def inspect(path: str) -> Image:
    fd = os.open(path, os.O_RDONLY)
    try:
        head = os.read(fd, _HEAD)
        return Image(_likeness(head), _is_loader(fd, head))
    finally:
        os.close(fd)


class Known:
    """The programs and scripts that rules name, so as to know them under another name."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._programs: dict[bytes, list[str]] = {}
        self._scripts: dict[bytes, list[_Script]] = {}
        for path in sorted(paths):
            if (head := _head(path)).startswith(b"\x7fELF"):
                self._programs.setdefault(_likeness(head), []).append(path)
            elif head:
                line = os.fsdecode(head[2:256].partition(b"\n")[0]).strip().split(None, 1)
                self._scripts.setdefault(head, []).append(_Script(path, line if head[:2] == b"#!" else []))

    def originals(self, image: Image, resource: str, argv: Sequence[str]) -> list[Call]:
        """The same call, of each program that this one is a copy of."""
        paths = self._programs.get(image.likeness, [])
        return [] if resource in paths else [Call(path, words_of(path, argv)) for path in paths]

    def scripts(self, pid: int, resource: str, argv: Sequence[str]) -> Iterator[tuple[Call, bool]]:
        """Each known script that this interpreter is given, and whether just as its `#!` line says."""
        for at, word in enumerate(argv[1:_DEPTH] if self._scripts else (), 1):
            if word.startswith("-") or not (path := _inside(pid, word)):
                continue
            alike = self._scripts.get(_head(path), [])
            same = [script for script in alike if _is_same_file(script.path, path)]
            for script in same or alike:
                if (expected := _options(script.line, resource, argv[0])) is not None:
                    yield Call(script.path, tuple(argv[at + 1 :])), bool(same) and argv[1:at] == expected


def _options(line: list[str], resource: str, called: str) -> list[str] | None:
    """What the `#!` line puts between this program and the script; None if it is not the interpreter."""
    interpreter, *rest = line or ["/bin/sh"]
    names = {os.path.basename(called), os.path.basename(resource)}
    if os.path.realpath(interpreter) == resource or os.path.basename(interpreter) in names:
        return rest
    words = rest[0].split() if rest and os.path.basename(interpreter) == "env" else []
    for at, word in enumerate(words):
        if word[0] != "-" and "=" not in word:
            return words[at + 1 :] if any(name.startswith(os.path.basename(word)) for name in names) else None
    return None


def _inside(pid: int, word: str) -> str:
    """A path by which the supervisor reaches what the process would open, links followed as it would."""
    root = f"/proc/{pid}/root"
    here, links = "" if word.startswith("/") else os.readlink(f"/proc/{pid}/cwd").rstrip("/"), 0
    names = word.split("/")[::-1]
    while names and links < 40:
        if (name := names.pop()) == "..":
            here = here.rpartition("/")[0]
        elif name not in ("", "."):
            if f"{here}/{name}" == "/proc/self":  # a script that was started by descriptor
                return "/".join([f"/proc/{pid}", *names[::-1]]) if names[1:] == ["fd"] else ""
            try:
                is_link = stat.S_ISLNK(os.lstat(f"{root}{here}/{name}").st_mode)
                target = os.readlink(f"{root}{here}/{name}") if is_link else ""
            except OSError:
                return ""
            here, links = (
                "" if target.startswith("/") else here if target else f"{here}/{name}",
                links + is_link,
            )
            names += target.split("/")[::-1]
    return "" if names else root + here


def _head(path: str) -> bytes:
    """The start of a regular file. Nothing else is opened: a FIFO or a device would notice."""
    try:
        handle = os.open(path, os.O_PATH)
    except OSError:
        return b""
    try:
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            return b""
        with open(os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:
            return file.read(_HEAD)
    except OSError:
        return b""
    finally:
        os.close(handle)


def _is_same_file(first: str, second: str) -> bool:
    try:
        return os.path.samefile(first, second)
    except OSError:
        return False


def _likeness(head: bytes) -> bytes:
    """The first page holds the segments' sizes and the build id. Stripping changes only what is left out."""
    return head[:40] + head[48:58] + head[64:]


def _is_loader(fd: int, head: bytes) -> bool:
    """A shared library that starts with no loader of its own. A static program has no soname."""
    try:
        kind, table, size, count = struct.unpack_from("<16xH14xQ14xHH", head)
        if kind != ET_DYN:
            return False
        headers = head[table:] if table + size * count <= len(head) else os.pread(fd, _MOST_READ, table)
        dynamic = b""
        for at in range(count):
            kind, offset, length = struct.unpack_from("<I4xQ16xQ", headers, at * size)
            if kind == PT_INTERP:
                return False
            if kind == PT_DYNAMIC:
                dynamic = os.pread(fd, min(length, _MOST_READ) & ~15, offset)
        tags = dict(struct.iter_unpack("<qQ", dynamic))
    except (struct.error, OverflowError):
        return True  # not a program of this architecture, and so nothing that a rule could be checked on
    return DT_SONAME in tags
