"""A disk that fills under the ledger, and then has room again."""

import json
import os
import subprocess
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from stresses import TIERS, Trial, failing, flaw_in, survivors

TRIES, ANSWERED = 120, "204"
# The last request is the twin of those refused: it shows that the session and its broker lived through them.
WORK = f"""
get() {{ curl -s -m 20 -o /dev/null -w "%{{http_code}} " "$0/$1"; }}
for n in $(seq {TRIES}); do get $n; done; echo; read -r _; get again
"""
# The ledger lies on a small tmpfs, in a mount namespace of the trial's own.
ON_A_SMALL_DISK = """
mount -t tmpfs -o size=128k small ../outside && head -c 32768 /dev/zero > ../outside/ballast || exit
setpriv --inh-caps=-all --ambient-caps=-all "$@" && cp ../outside/ledger ..
"""


def full_disk(root: Path, scale: float) -> Iterator[Trial]:
    for tier in TIERS:
        yield _trial(root, tier)


def _trial(root: Path, tier: str) -> Trial:
    arrived: list[str] = []

    class Counting(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            arrived.append(self.path[1:])
            self.send_response(int(ANSWERED))
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Counting) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            result, problems = _fill(root, tier, f"localhost:{server.server_port}", arrived)
        finally:
            server.shutdown()
    problems += [f"{each.name()} is left" for each in survivors()]
    return f"A disk that fills under the ledger, at the {tier} tier", result, problems


def _fill(root: Path, tier: str, where: str, arrived: list[str]) -> tuple[str, list[str]]:
    own = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    run = ["capwrap", "run", "--isolation", tier, "--ledger", "../outside/ledger", "--connect", where, "--"]
    argv = ["unshare", *own, "--mount", "sh", "-c", ON_A_SMALL_DISK, "sh", *run, "sh", "-c", WORK, where]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(argv, text=True, **pipes) as process:
        statuses = process.stdout.readline().split()
        if len(statuses) != TRIES:
            return f"{len(statuses)} of {TRIES} requests made", [
                f"the session died: {process.communicate()[1]!r}"
            ]
        disk = Path(f"/proc/{process.pid}/root{root}/outside")
        free, when_full = os.statvfs(disk).f_bavail, (disk / "ledger").read_bytes()
        problems = flaw_in(disk / "ledger", may_lack_its_end=True)
        (disk / "ballast").unlink()
        again, said = process.communicate("\n")
    sent = [str(number) for number, status in enumerate(statuses, 1) if status == ANSWERED]
    result = f"{len(sent)} of {TRIES} requests recorded and sent, {TRIES - len(sent)} refused"
    if process.returncode:
        return result, [*problems, f"the session gave {process.returncode}: {said!r}"]
    at_last = (root / "ledger").read_bytes()
    problems += flaw_in(root / "ledger") + failing(
        {
            "no request was sent": bool(sent),
            "the disk never filled": free == 0 and len(sent) < TRIES,
            "a request was sent after one was refused": ANSWERED not in statuses[len(sent) :],
            f"{len(sent)} were answered, and {_grants(when_full)} recorded": _grants(when_full) == len(sent),
            "those that arrived are not those that were answered": arrived == [*sent, "again"],
            "with room again, a request was refused": again.strip() == ANSWERED,
            "the last request is not recorded": _grants(at_last) == len(sent) + 1,
            "an earlier record was lost": at_last.startswith(when_full),
            "capwrap did not say so": "No space" in said,
        }
    )
    return f"{result}; one more sent once there was room", problems


def _grants(ledger: bytes) -> int:
    records = map(json.loads, ledger.splitlines())
    return sum(
        each.get("decision") == "grant" and each["requested"]["action"] == "connect" for each in records
    )
