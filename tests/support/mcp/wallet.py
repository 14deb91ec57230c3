"""A server on the official Python SDK, which speaks both protocol styles. It notes each transfer in a file.

It serves HTTP on the socket in LISTEN_FD, or else stdio.
"""

import os
import socket
import sys
from typing import Annotated

import anyio
import mcp_types as types
from mcp.server.mcpserver import ListRoots, MCPServer, Resolve, Sample
from pydantic import Field

server = MCPServer("wallet", log_level="ERROR")


def note(line):
    with open(sys.argv[1], "a") as journal:
        print(line, file=journal)


@server.tool()
def send(amount_sats: Annotated[int, Field(json_schema_extra={"x-mcp-header": "Amount"})]) -> str:
    note(amount_sats)
    return f"sent {amount_sats}"


@server.tool()
async def wait() -> str:
    note("waiting")
    try:
        await anyio.sleep(60)
    finally:
        note("stopped")
    return "waited"


def advice():
    question = types.SamplingMessage(role="user", content=types.TextContent(type="text", text="Buy?"))
    return Sample([question], max_tokens=50)


@server.tool()
def advise(answer: Annotated[types.CreateMessageResult, Resolve(advice)]) -> str:
    return f"the model said {answer.content.text}"


def roots():
    return ListRoots()


@server.tool()
def folders(answer: Annotated[types.ListRootsResult, Resolve(roots)]) -> str:
    return " ".join(str(root.uri) for root in answer.roots)


if "LISTEN_FD" in os.environ:
    import uvicorn

    config = uvicorn.Config(server.streamable_http_app(), log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=int(os.environ["LISTEN_FD"]))])
else:
    server.run()
