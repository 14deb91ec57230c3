"""Inside a session: `call.py SERVER TOOL JSON` makes one call, prints its text, and exits 1 on an error."""

import json
import subprocess
import sys

server, tool, arguments = sys.argv[1:]
proxy = subprocess.Popen(["capwrap", "mcp", server], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def send(method, params, **id):
    print(
        json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **id}), file=proxy.stdin, flush=True
    )
    return id and next(each for each in map(json.loads, proxy.stdout) if each.get("id") == id["id"])


client = {"name": "call", "version": "1"}
send("initialize", {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}, id=1)
send("notifications/initialized", {})
reply = send("tools/call", {"name": tool, "arguments": json.loads(arguments)}, id=2)
proxy.communicate()
print(reply["error"]["message"] if "error" in reply else reply["result"]["content"][0]["text"])
sys.exit("error" in reply or bool(reply["result"].get("isError")))
