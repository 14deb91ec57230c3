"""The supervisor's one wait: descriptors, each with what to do when it is readable."""

import select
from collections.abc import Callable


class Loop:
    def __init__(self) -> None:
        self._poll = select.poll()
        self._readers: dict[int, Callable[[], None]] = {}

    def add(self, fd: int, reader: Callable[[], None]) -> None:
        self._readers[fd] = reader
        self._poll.register(fd, select.POLLIN)

    def remove(self, fd: int) -> None:
        if self._readers.pop(fd, None):
            self._poll.unregister(fd)

    def step(self) -> None:
        """Serve one descriptor. Its reader may have drained or closed the others, so they must wait."""
        fd, _ = self._poll.poll()[0]
        reader = self._readers[fd]
        self.remove(fd)
        self.add(fd, reader)  # to the back of the queue
        reader()
