"""Where a path leads when a server opens it, for `path_under`. `os.path.realpath` guesses; this refuses."""

import errno
import os
import stat
import unicodedata

_PATH_MAX = 4096
_MAX_LINKS = 40
_ASCII_WITH_TWINS = frozenset("K;`")  # the canonical forms of U+212A, U+037E and U+1FEF


def real(path: str) -> str:
    """Follow the symlinks of an absolute path, whose end need not exist. Raises OSError where in doubt."""
    if len(path) >= _PATH_MAX:
        raise OSError(errno.ENAMETOOLONG, "the path is too long")
    reached, ahead, links = "/", path.split("/")[::-1], 0
    while ahead:
        step = os.path.normpath(os.path.join(reached, name := ahead.pop()))
        if step == "/proc":
            raise OSError(errno.EXDEV, "a link in /proc leads elsewhere for each process")
        try:
            is_link = stat.S_ISLNK(os.lstat(step).st_mode)
        except FileNotFoundError:
            if ".." in ahead or _has_twin(reached, name):
                raise
            return os.path.normpath(os.path.join(step, *ahead[::-1]))
        if not is_link:
            reached = step
        elif (links := links + 1) > _MAX_LINKS:
            raise OSError(errno.ELOOP, "too many symlinks")
        else:
            target = os.readlink(step)
            reached = "/" if target.startswith("/") else reached
            ahead += target.split("/")[::-1]
    return reached


def _has_twin(folder: str, name: str) -> bool:
    """For a name that is absent, server-filesystem takes one in another Unicode form, which may be a link."""
    if name.isascii() and _ASCII_WITH_TWINS.isdisjoint(name):
        return False
    wanted = unicodedata.normalize("NFC", name)
    return any(unicodedata.normalize("NFC", entry) == wanted for entry in os.listdir(folder))
