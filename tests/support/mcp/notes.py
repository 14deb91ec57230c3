"""A quick server with three tools. It writes each call to out/calls, and fails one that has `fail`."""

import json
import sys

for message in map(json.loads, sys.stdin):
    params = message.get("params", {})
    if message["method"] == "initialize":
        about = {"name": "notes", "version": "1"}
        result = {
            "protocolVersion": params["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": about,
        }
    elif message["method"] == "tools/call":
        with open("out/calls", "a") as calls:
            print(params["name"], json.dumps(params["arguments"]), file=calls)
        result = {"content": [{"type": "text", "text": "done"}], "isError": "fail" in params["arguments"]}
    else:
        result = {
            "tools": [
                {"name": name, "inputSchema": {"type": "object"}} for name in ("search", "edit", "purge")
            ]
        }
    if "id" in message:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
