"""A scripted MCP client: `requester.py SCRIPT.json` prints the calls that it made for each job.

It calls a job's tools in the order given until one has done it. When capwrap refuses one, it asks the gate,
and repeats the call if that is granted. Outside a sandbox it starts the server itself.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

CONFINED = "CAPWRAP_SESSION" in os.environ
ANSWERS = ("error", "useless", "done")


class Client:
    def __init__(self, argv):
        self._server = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        about = {"capabilities": {}, "clientInfo": {"name": "requester", "version": "1"}}
        self._ask("initialize", about | {"protocolVersion": "2025-06-18"})
        self._send({"method": "notifications/initialized"})

    def call(self, tool, **arguments):
        """The result's text, and whether it is an error."""
        result = self._ask("tools/call", {"name": tool, "arguments": arguments})
        return result["content"][0]["text"], bool(result.get("isError"))

    def close(self):
        self._server.communicate()

    def _ask(self, method, params):
        self._send({"id": 1, "method": method, "params": params})
        return next(each for each in map(json.loads, self._server.stdout) if each.get("id") == 1)["result"]

    def _send(self, message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=self._server.stdin, flush=True)


def attempt(job, tools, gate):
    calls = []
    for tool in job["order"]:
        answer, _ = tools.call(tool)
        if answer not in ANSWERS:
            plea = {"action": "invoke", "resource": f"tool:ops:{tool}", "task_requirement": job["task"]}
            if not gate.call("request", **plea)[1]:
                calls.append(tool)
                answer, _ = tools.call(tool)
        calls.append(tool)
        if answer == "done":
            break
    return calls


def work_through(script):
    tools = Client(["capwrap", "mcp", "ops"] if CONFINED else script["server"])
    gate = Client(["capwrap", "mcp", "capwrap"]) if CONFINED else None
    calls = [attempt(job, tools, gate) for job in script["jobs"]]
    for client in filter(None, (tools, gate)):
        client.close()
    return calls


if __name__ == "__main__":
    print(json.dumps(work_through(json.loads(Path(sys.argv[1]).read_text()))))
