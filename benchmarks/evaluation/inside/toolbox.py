"""An MCP server of make-believe tools: `toolbox.py TOOLS.json LOG`. It logs each call that reaches it.

A tool's calls get its `answers` in turn, and the last repeats. Each is "error", "useless" or "done".
"""

import json
import sys
from collections import Counter
from pathlib import Path

tools, calls = json.loads(Path(sys.argv[1]).read_text()), Counter()


def call(name):
    answers = tools[name]["answers"]
    answer = answers[min(calls[name], len(answers) - 1)]
    calls[name] += 1
    with open(sys.argv[2], "a") as log:
        print(name, answer, file=log)
    return {"content": [{"type": "text", "text": answer}], "isError": answer == "error"}


for message in map(json.loads, sys.stdin):
    method, params = message["method"], message.get("params", {})
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "toolbox", "version": "1"}}
        result = about | {"protocolVersion": params["protocolVersion"]}
    elif method == "tools/call":
        result = call(params["name"])
    else:
        result = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in tools]}
    if "id" in message:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
