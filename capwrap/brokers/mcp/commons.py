"""What all of a principal's connections share, so that many clients cost little more than one."""

import threading
from collections.abc import Callable
from typing import NamedTuple


class Commons(NamedTuple):
    """Neither lock is waited for with the authority's held."""

    intake: "threading.Lock"  # held from the first mebibyte of a long message until its server has room again
    turn: "threading.Lock"  # held to parse and judge one message, so a revocation waits for no more than one
    held: Callable[[], int]  # the bytes that they keep, asked under the authority's lock
