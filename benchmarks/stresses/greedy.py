"""What a greedy session runs: the act that its first argument names, on as many threads as its second says.

Ten times a second it prints how often it has met each outcome, so that a hog that does nothing is noticed.
"""

import errno
import json
import os
import resource
import select
import signal
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from urllib.parse import urlsplit

MEBIBYTE = 2**20
HELPING, MOST_EATERS = 32 * MEBIBYTE, 32  # each is far below the limit, so only their total can reach it
outcomes: Counter[str] = Counter()
held: dict[int, socket.socket] = {}
answers = select.epoll()
eaters: set[int] = set()


def fork() -> None:
    os.fork()


def fill() -> None:
    with open("/tmp/file", "ab", buffering=0) as file:
        file.write(bytes(MEBIBYTE))


def eat() -> None:
    if len(eaters) < MOST_EATERS:
        reader, writer = os.pipe()
        if (pid := os.fork()) == 0:
            _helping = b"x" * HELPING
            os.close(writer)
            signal.pause()
        eaters.add(pid)
        os.close(writer)
        os.read(reader, 1)
        os.close(reader)
    time.sleep(0.05)
    while eaters and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        eaters.remove(ended[0])
        outcomes[f"exit {os.waitstatus_to_exitcode(ended[1])}"] += 1


def tunnel() -> None:
    with _proxy(b"CONNECT no.test:1 HTTP/1.1\r\nHost: no.test:1\r\n\r\n") as sock:
        outcomes[sock.recv(12).decode()] += 1


def hold() -> None:
    """Stall on both sockets, never hang up, and count those callers that are turned away."""
    for fd, _ in answers.poll(0):
        is_control = held[fd].family == socket.AF_UNIX
        outcomes["turned away" if is_control else held[fd].recv(12).decode()] += 1
    for sock in (_proxy(b"GET"), _control(b"1")):
        held[sock.fileno()] = sock
        answers.register(sock, select.EPOLLIN | select.EPOLLONESHOT)


def ask_why() -> None:
    """Each denial is a record."""
    message = json.dumps([1, "why", {"action": "read", "resource": "/" + "x" * 200, "cwd": "/"}]).encode()
    with _control(len(message).to_bytes(4, "little") + message) as sock, sock.makefile("rb") as stream:
        data = stream.read()[4:]
    _, kind, body = json.loads(data or '[1, "no reply", {}]')
    outcomes[body.get("message", kind).partition(" (")[0]] += 1


def _proxy(data: bytes) -> socket.socket:
    url = urlsplit(os.environ["HTTPS_PROXY"])
    return _dial(socket.AF_INET, (url.hostname, url.port), data)


def _control(data: bytes) -> socket.socket:
    return _dial(socket.AF_UNIX, "/run/capwrap/control", data)


def _dial(family: int, address: object, data: bytes) -> socket.socket:
    sock = socket.socket(family)
    sock.connect(address)
    sock.sendall(data)
    return sock


def _repeat(act: Callable[[], None]) -> None:
    while True:
        try:
            act()
        except OSError as error:
            outcomes[errno.errorcode[error.errno]] += 1
            time.sleep(0.001)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for _ in range(int(sys.argv[2])):
        threading.Thread(target=_repeat, args=(globals()[sys.argv[1]],), daemon=True).start()
    while True:
        print(json.dumps(dict(outcomes)), flush=True)
        time.sleep(0.1)
