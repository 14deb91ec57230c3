"""Run the MCP conformance suite's server scenarios without the broker and through it, all granted.

    python ci/mcp/conformance/run.py        # with Node 22 or later first on PATH

The suite needs a URL and the broker's clients speak stdio, so front.cjs stands between them. Exits with 1 if
the fixture's results differ through the broker. server-everything lacks most of what the scenarios call.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[2]))

from capwrap.brokers.mcp.streamable import HttpServer  # noqa: E402
from tests.support.mcp.rig import Rig, npm_server, packages  # noqa: E402
from tests.support.mcp.web import serving, serving_node  # noqa: E402


def node_22():
    node = shutil.which("node")
    if not node or int(subprocess.check_output([node, "-p", "parseInt(process.versions.node)"])) < 22:
        sys.exit("run.py: the conformance suite needs Node 22 or later on PATH")
    return node


def run_suite(node, installed, url):
    """Whether each scenario passed, by name."""
    suite = installed / "node_modules/@modelcontextprotocol/conformance/dist/index.js"
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([node, suite, "server", "--url", url, "-o", folder], stdout=subprocess.DEVNULL)
        return {
            re.sub(r"^server-|-\d{4}-\d\d-\d\dT.*", "", report.parent.name): all(
                check["status"] != "FAILURE" for check in json.loads(report.read_text())
            )
            for report in sorted(Path(folder).glob("*/checks.json"))
        }


def through_broker(node, installed, choose):
    with Rig() as rig, ExitStack() as stack:
        for surface in ("s", "s.prompts", "s.resources", "s.client"):
            rig.table.grant(f"tool:{surface}:*")
        relay = rig.command("s", choose(rig))
        return run_suite(
            node, installed, stack.enter_context(serving(node, HERE / "front.cjs", installed, *relay))
        )


def compare(name, node, installed, command, url):
    """Print the results, and return whether the broker changed any."""
    direct = run_suite(node, installed, url)
    print(f"{name}, without the broker: {sum(direct.values())} of {len(direct)} scenarios pass")
    routes = {"stdio": lambda rig: rig.program(*command), "HTTP": lambda rig: HttpServer(url)}
    differs = not direct
    for transport, choose in routes.items():
        results = through_broker(node, installed, choose)
        print(f"{name}, through the broker to {transport}: {sum(results.values())} of {len(results)}")
        for scenario in sorted(direct.keys() | results.keys()):
            if direct.get(scenario) != results.get(scenario):
                differs = True
                print(f"    {scenario} now {'passes' if results.get(scenario) else 'fails'}")
    return differs


def main():
    node, installed = node_22(), packages(HERE / "package.json")
    fixture, everything = [node, HERE / "fixture.cjs", installed], [node, npm_server("everything")]
    with serving(*fixture) as url:
        differs = compare("fixture", node, installed, fixture, url)
    with serving_node(*everything, "streamableHttp") as url:
        compare("server-everything", node, installed, everything, url)
    return int(differs)


if __name__ == "__main__":
    sys.exit(main())
