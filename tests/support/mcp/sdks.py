"""The official SDKs' clients, each given the command that starts a server."""

import asyncio
import json
import subprocess

import pytest
from mcp import Client, StdioServerParameters

from tests.support.mcp.rig import HERE, packages
from tests.support.requirements import require

VERSIONS = {"legacy": "2025-11-25", "auto": "2026-07-28"}
both_styles = pytest.mark.parametrize("mode", VERSIONS)


def with_python(command, scenario, **options):
    async def run():
        async with Client(StdioServerParameters(command=command[0], args=command[1:]), **options) as client:
            return await asyncio.wait_for(scenario(client), 30)

    return asyncio.run(run())


def with_typescript(command, mode, *steps):
    plan = json.dumps({"command": command, "mode": mode, "steps": steps})
    argv = [require("node"), HERE / "client.mjs", packages(), plan]
    report = json.loads(subprocess.run(argv, check=True, stdout=subprocess.PIPE, timeout=60).stdout)
    return report["version"], report["results"]


def call(name, **arguments):
    return "callTool", {"name": name, "arguments": arguments}
