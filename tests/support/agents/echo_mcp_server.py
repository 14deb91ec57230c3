"""An MCP server on stdio with two tools: `shout` answers in capitals, and `whisper` in small letters."""

import json
import sys
from pathlib import Path

TOOLS = {"shout": str.upper, "whisper": str.lower}
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}


def command(box):
    """Put a copy where the box's user can read it, and return the command line that starts it."""
    return [box.python, str(box.write(box.outside / "echo_mcp_server.py", Path(__file__).read_text()))]


def answer(method, params):
    if method == "initialize":
        server = {"name": "echo", "version": "1"}
        version = params["protocolVersion"]
        return {"result": {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": server}}
    if method == "tools/list":
        return {"result": {"tools": [{"name": name, "inputSchema": SCHEMA} for name in TOOLS]}}
    if method == "tools/call":
        text = TOOLS[params["name"]](params["arguments"]["text"])
        return {"result": {"content": [{"type": "text", "text": text}]}}
    return {"error": {"code": -32601, "message": "no such method"}}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            reply = answer(request["method"], request.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
