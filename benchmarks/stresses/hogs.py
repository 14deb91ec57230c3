"""Sessions that take all they can. Each must stay within its limits, and the operator must still be heard."""

import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

import capwrap
from stresses import Trial, flaw_in, survivors

PROCESSES, MEBIBYTES = 200, 64
LIMITS = f"""
extends = ["default"]
needs.connect = ["api.example.test:443"]
limits = {{ processes = {PROCESSES}, tmp_size = "{MEBIBYTES}M", ledger_size = "{MEBIBYTES // 4}M"%s }}
"""
MEMORY = f', memory = "{4 * MEBIBYTES}M"'
PRELUDE = """
import json, os, socket, threading, time
def forever(act, threads=1):
    def loop():
        while True:
            try: act()
            except (OSError, MemoryError): time.sleep(0.001)
    print(flush=True)
    for _ in range(threads - 1): threading.Thread(target=loop).start()
    loop()
def dial(family, address, data):
    sock = socket.socket(family); sock.connect(address); sock.sendall(data); return sock
def proxy(data): return dial(socket.AF_INET, ("127.0.0.1", 28391), data)
def control(data): return dial(socket.AF_UNIX, "/run/capwrap/control", data)
def eat(): os.wait() if os.fork() else [held.append(b"x" * 2**20) for _ in range(1024)] and os._exit(0)
held, file = [], os.open("/tmp/file", os.O_WRONLY | os.O_CREAT)
tunnel = b"CONNECT no.test:1 HTTP/1.1\\r\\nHost: no.test:1\\r\\n\\r\\n"
why = json.dumps([1, "why", {"action": "read", "resource": "/" + "x" * 200, "cwd": "/"}]).encode()
"""
HOGS = {
    "Forks without end": "forever(os.fork)",
    "Fills /tmp": "forever(lambda: os.write(file, bytes(2**20)))",
    "Eats memory": "forever(eat)",
    "Floods the proxy": "forever(lambda: proxy(tunnel).recv(1), 32)",
    "Holds connections open": "forever(lambda: held.extend([proxy(b'GET'), control(b'1')]))",
    "Floods the ledger": "forever(lambda: control(len(why).to_bytes(4, 'little') + why).recv(1), 32)",
}


def hogs(root: Path, scale: float) -> Iterator[Trial]:
    for title, source in HOGS.items():
        (profile := root / "limits.toml").write_text(LIMITS % (MEMORY if "memory" in title else ""))
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        try:
            session = capwrap.spawn(["/usr/bin/python3", "-c", PRELUDE + source], profile=profile, **streams)
        except capwrap.CapwrapError as error:
            is_undelegated = "limits.memory cannot be enforced" in str(error)
            yield title, "not tried: no cgroup is delegated", [] if is_undelegated else [str(error)]
            continue
        with session:
            yield title, *_watch(session, max(10 * scale, 1))


def _watch(session: capwrap.Session, seconds: float) -> tuple[str, list[str]]:
    supervisor = psutil.Process(session.status()["pid"])
    session.stdout.readline()
    time.sleep(seconds)
    family = supervisor.children(recursive=True)
    own, largest = supervisor.memory_info().rss / 2**20, max(map(_mebibytes, family))
    inside = next(each for each in family if each.name() == "python3")
    tmp = os.statvfs(f"/proc/{inside.pid}/root/tmp")
    began = time.monotonic()
    session.revoke("connect", "api.example.test:443")
    revoked = time.monotonic()
    session.stop()
    session.wait()
    revoke, stop = revoked - began, time.monotonic() - revoked
    used, ledger = (
        (tmp.f_blocks - tmp.f_bfree) * tmp.f_frsize / 2**20,
        os.path.getsize(session.ledger) / 2**20,
    )
    bounds = {
        "revoke took over a second": revoke <= 1,
        "stop took over a second": stop <= 1,
        "too many processes": len(family) <= PROCESSES + 2,
        "/tmp grew past its limit": used <= MEBIBYTES,
        "a process grew past the limit": largest <= 5 * MEBIBYTES,
        "the ledger grew past its limit": ledger <= MEBIBYTES / 2,
    }
    problems = [text for text in bounds if not bounds[text]] + flaw_in(session.ledger)
    result = (
        f"{len(family)} processes, /tmp {used:.0f} MiB, ledger {ledger:.0f} MiB, supervisor {own:.0f} MiB"
    )
    result += f"; revoke {revoke * 1000:.0f} ms, stop {stop * 1000:.0f} ms"
    return result, problems + [f"{each.name()} is left" for each in survivors()]


def _mebibytes(process: psutil.Process) -> float:
    try:
        return process.memory_info().rss / 2**20
    except psutil.NoSuchProcess:
        return 0
