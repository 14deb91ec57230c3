"""Run the MCP conformance suite's server scenarios directly and through `capwrap mcp`, all granted.

    python ci/mcp/conformance/run.py        # with Node 22 or later first on PATH

The suite needs a URL and the broker's clients speak stdio, so front.cjs stands between them. Exits with 1 if
the fixture's results differ through the broker. server-everything lacks most of what the scenarios call.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[2]))

from tests.support.box import Box  # noqa: E402
from tests.support.mcp.product import Product  # noqa: E402
from tests.support.mcp.rig import npm_server, packages  # noqa: E402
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


def through_capwrap(node, installed, command, url):
    with Box(os.geteuid(), os.getegid()) as box, Product(box) as product:
        if url:
            product.url("s", url)
        else:
            product.program("s", *command, read=[HERE, installed, packages()])
        for surface in ("s", "s.prompts", "s.resources", "s.client"):
            product.grant(f"tool:{surface}:*")
        with serving(node, HERE / "front.cjs", installed, *product.command("s")) as front:
            return run_suite(node, installed, front)


def compare(name, node, installed, command, url):
    """Print the results, and return whether the broker changed any."""
    direct = run_suite(node, installed, url)
    print(f"{name}, without the broker: {sum(direct.values())} of {len(direct)} scenarios pass")
    differs = not direct
    for transport, target in (("stdio", None), ("HTTP", url)):
        results = through_capwrap(node, installed, command, target)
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
