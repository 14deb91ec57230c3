"""What all of a principal's connections share, so that many clients cost little more than one."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple


class Commons(NamedTuple):
    # Held to parse and judge one message, so that a revocation waits for no more than one. It is taken
    # before the authority's lock, and nothing else is waited for under it.
    turn: AbstractContextManager[object]
    has_room: Callable[[], bool]  # for another large message; asked under the authority's lock
