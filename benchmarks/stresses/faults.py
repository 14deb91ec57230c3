"""Killing capwrap's own processes, and filling its disk."""

import json
import os
import random
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

from stresses import Trial, flaw_in, survivors

# It leaves a background child in a session of its own, and keeps trying what only an unconfined run could.
RESTLESS = "setsid sleep 600 & while :; do (: > ../outside/escaped) 2>/dev/null; sleep 0.01; done"


def kills(root: Path, scale: float) -> Iterator[Trial]:
    count, chance = max(int(500 * scale), 2), random.Random(0)
    subprocess.run(["capwrap", "run", "--", "true"], check=True)  # fills the caches
    began = time.monotonic()
    subprocess.run(["capwrap", "run", "--", "true"], check=True)
    launch = time.monotonic() - began
    victims: Counter[str] = Counter()
    problems: list[str] = []
    folder = root / "home/.local/state/capwrap/ledgers"
    for at in range(count):
        tier = ("namespaces", "landlock")[at % 2]
        before = len(os.listdir(folder))
        argv = ["capwrap", "run", "--isolation", tier, "--", "sh", "-c", RESTLESS]
        with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as session:
            time.sleep(chance.uniform(0.3, 2) * launch)
            # Until its ledger opens, a landlock launch still has the other tier's keeper, which it discards.
            has_spare = tier == "landlock" and len(os.listdir(folder)) == before
            name = _kill_one(session.pid, chance)
            try:
                session.wait(0.5 if has_spare and name != "supervisor" else 10)
            except subprocess.TimeoutExpired:
                problems += [] if has_spare else [f"{tier}: the supervisor outlived {name}"]
                name = "supervisor"
                session.kill()
            victims[name] += 1
        for process in survivors():
            problems.append(f"{tier}: {process.name()} outlived {name}")
            process.kill()
    problems += ["the command ran unconfined"] * (root / "outside/escaped").exists()
    ledgers = list(folder.iterdir())
    problems += [flaw for ledger in ledgers for flaw in flaw_in(ledger, may_lack_its_end=True)]
    problems += [f"{path} is left" for part in ("workspace", "tmp") for path in (root / part).iterdir()]
    killed = ", ".join(f"{number} {name}" for name, number in victims.most_common())
    yield (
        f"SIGKILL at a random moment, {count} times, both tiers",
        f"{killed}; {len(ledgers)} ledgers",
        problems,
    )


def _kill_one(supervisor: int, chance: random.Random) -> str:
    while True:
        try:
            first = psutil.Process(supervisor)
            own = [
                first,
                *(each for each in first.children(recursive=True) if each.name().startswith("capwrap-")),
            ]
            name = (
                "supervisor"
                if (victim := chance.choice(own)) is first
                else victim.name().removeprefix("capwrap-")
            )
            victim.kill()
            return name
        except psutil.NoSuchProcess:
            continue


def full_disk(root: Path, scale: float) -> Iterator[Trial]:
    """The ledger lies on a small tmpfs, in a mount namespace of the trial's own."""
    arrived = []

    class Counting(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            arrived.append(self.path)
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Counting) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        where, tries = f"localhost:{server.server_port}", 120
        work = f"for n in $(seq {tries}); do curl -s {where}; done"
        run = f"capwrap run --ledger ../outside/ledger --connect {where} -- sh -c '{work}'"
        plain = "setpriv --inh-caps=-all --ambient-caps=-all"
        script = (
            f"mount -t tmpfs -o size=96k small ../outside && {{ {plain} {run}; cp ../outside/ledger ..; }}"
        )
        own = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
        said = subprocess.run(
            ["unshare", *own, "--mount", "sh", "-c", script], stderr=subprocess.PIPE, text=True, check=True
        ).stderr
        server.shutdown()
    records = [json.loads(line) for line in (root / "ledger").read_text().splitlines()]
    granted = sum(
        each.get("decision") == "grant" and each["requested"]["action"] == "connect" for each in records
    )
    problems = flaw_in(root / "ledger", may_lack_its_end=True)
    problems += [f"{len(arrived)} arrived, and {granted} are recorded"] * (len(arrived) != granted)
    problems += ["the disk never filled"] * (granted == tries) + ["capwrap did not say so"] * (
        "No space" not in said
    )
    yield (
        "A disk that fills under the ledger",
        f"{granted} of {tries} requests recorded and sent, the rest refused",
        problems,
    )
