"""Time a call of server-everything's `get-sum`, made directly and through the MCP broker.

    python benchmarks/mcp.py

The broker runs in a process of its own. It checks one bounded argument, and writes two ledger records a call.
"""

import argparse
import http.client
import json
import multiprocessing
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from urllib.parse import urlsplit

from timing import describe_machine, interleave

sys.path.append(str(Path(__file__).parents[1]))

from capwrap.audit.ledger import Ledger
from capwrap.authority.provenance import digest
from capwrap.brokers.mcp.contract import Observation, Use
from capwrap.brokers.mcp.streamable import HttpServer
from tests.support.mcp.peer import Peer, text_of
from tests.support.mcp.rig import Rig, npm_server
from tests.support.mcp.table import Table, Verdict
from tests.support.mcp.web import serving_node
from tests.support.requirements import require

TARGET_MS = 0.3
BASELINES = {"stdio, broker": "stdio", "stdio, relay and broker": "stdio", "HTTP, broker": "HTTP"}
ANSWER = "is 500001"


class RecordingTable(Table):
    def __init__(self, path: str) -> None:
        super().__init__()
        self._ledger = Ledger(path, "session", "task", "state")

    def decide(self, use: Use) -> Verdict:
        verdict = super().decide(use)
        self._ledger.append([("decision", {"resource": use.resource, **verdict._asdict()})])
        return verdict

    def observe(self, observation: Observation) -> None:
        fields = observation._asdict() | {"arguments": digest(observation.arguments)}
        self._ledger.append([("tool_call_observation", fields)])


def run_broker(parent: Connection, command: list[str], url: str) -> None:
    with tempfile.TemporaryDirectory() as folder, Rig(RecordingTable(f"{folder}/ledger")) as rig:
        rig.table.grant("tool:all:get-sum", {"max_a": 500000})
        program = rig.program(*command)
        parent.send(
            [rig.listen("all", program), rig.command("all", program), rig.listen("all", HttpServer(url))]
        )
        parent.recv()


def caller(stream: socket.socket, stack: ExitStack) -> Callable[[], None]:
    stack.callback((client := Peer(stream)).close)
    client.initialize()

    def call() -> None:
        assert ANSWER in text_of(client.call("get-sum", a=500000, b=1))

    return call


def to_program(command: list[str], stack: ExitStack) -> Callable[[], None]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=subprocess.DEVNULL, env={})
    stack.enter_context(process)
    stack.callback(process.kill)
    return caller(ours, stack)


def to_socket(path: str, stack: ExitStack) -> Callable[[], None]:
    stream = socket.socket(socket.AF_UNIX)
    stream.connect(path)
    return caller(stream, stack)


def to_url(url: str) -> Callable[[], None]:
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    headers = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}

    def post(**message: object) -> http.client.HTTPResponse:
        connection.request("POST", "/mcp", json.dumps({"jsonrpc": "2.0", **message}).encode(), headers)
        return connection.getresponse()

    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "", "version": ""}}
    with post(id=0, method="initialize", params=hello) as response:
        headers["Mcp-Session-Id"] = response.headers["Mcp-Session-Id"]
        headers["MCP-Protocol-Version"] = "2025-11-25"
        response.read()
    post(method="notifications/initialized").read()

    def call() -> None:
        params = {"name": "get-sum", "arguments": {"a": 500000, "b": 1}}
        assert ANSWER in post(id=1, method="tools/call", params=params).read().decode()

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=2000)
    rounds = parser.parse_args().rounds
    command = [require("node"), str(npm_server("everything"))]
    with ExitStack() as stack:
        url = stack.enter_context(serving_node(*command, "streamableHttp"))
        ours, theirs = multiprocessing.Pipe()
        (broker := multiprocessing.Process(target=run_broker, args=(theirs, command, url))).start()
        stack.callback(broker.join)
        stack.callback(ours.send, None)
        stdio_path, relay, http_path = ours.recv()
        stdio = {
            "stdio": to_program(command, stack),
            "stdio, broker": to_socket(stdio_path, stack),
            "stdio, relay and broker": to_program(relay, stack),
        }
        timings = interleave(stdio, rounds, rounds // 2)
        web = {"HTTP": to_url(url), "HTTP, broker": to_socket(http_path, stack)}
        timings |= interleave(web, rounds, rounds // 2)
    print(describe_machine())
    for name, timing in timings.items():
        line = (
            f"{name:25}{timing.median:6.3f} ms ({timing.first_quartile:.3f} to {timing.third_quartile:.3f})"
        )
        if name in BASELINES:
            direct = timings[BASELINES[name]].median
            added = timing.median - direct
            line += f"  {timing.median / direct:.2f} x direct, {added:+.3f} ms: "
            line += f"{'within' if added <= TARGET_MS else 'over'} the target of {TARGET_MS} ms"
        print(line)


if __name__ == "__main__":
    main()
