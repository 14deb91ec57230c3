"""Carrying bytes both ways until both sides have finished.

Each direction has a thread. The end of one direction is passed on as a half-close and the other goes on; an
error in either cuts the flow. A direction between two sockets starts by copying, and moves to `splice` once
it proves to be bulk, so an interactive connection costs no pipes.
"""

import fcntl
import os
import threading
from collections.abc import Callable

from capwrap.brokers.net.flows import Flow
from capwrap.brokers.net.streams import SocketStream, Stream

_BULK = 32 * 1024
# Pipes count against a quota of 64 MiB for each user, past which all that user's new pipes are tiny.
_PIPE_SIZE = 256 * 1024


class _SinkClosed(Exception):
    """It has stopped reading, but its last words may still be on their way in the other direction."""


def relay(flow: Flow, client: Stream, upstream: Stream) -> None:
    both_ways(flow, lambda: pump(client, upstream), lambda: pump(upstream, client))


def both_ways(flow: Flow, outward: Callable[[], None], inward: Callable[[], None]) -> None:
    """Run the two directions. An exception from `outward`, other than a broken socket, is raised here."""

    def run(direction: Callable[[], None]) -> None:
        try:
            direction()
        except OSError:
            flow.cut()
        except BaseException:
            flow.cut()
            raise

    thread = threading.Thread(target=run, args=(inward,), name="capwrap-net-inward", daemon=True)
    thread.start()
    try:
        run(outward)
    finally:
        thread.join()


def pump(source: Stream, sink: Stream) -> None:
    try:
        while data := source.receive():
            try:
                sink.send(data)
            except ConnectionError:
                raise _SinkClosed from None
            if len(data) >= _BULK and _splice(source, sink):
                break
    except _SinkClosed:
        return
    sink.finish()


def _splice(source: Stream, sink: Stream) -> bool:
    """Move the rest of the stream inside the kernel. False if that cannot be done."""
    if not (isinstance(source, SocketStream) and isinstance(sink, SocketStream)):
        return False
    try:
        read_end, write_end = os.pipe()
    except OSError:
        return False
    try:
        try:
            fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
        except OSError:
            pass  # over this user's pipe quota; the default size works, more slowly
        while waiting := os.splice(source.socket.fileno(), write_end, _PIPE_SIZE):
            while waiting:
                try:
                    waiting -= os.splice(read_end, sink.socket.fileno(), waiting)
                except ConnectionError:
                    raise _SinkClosed from None
    finally:
        os.close(read_end)
        os.close(write_end)
    return True
