"""The official SDKs' clients, through the proxy, to real servers."""

import asyncio
import json
import subprocess
import sys

import mcp_types as types
import pytest
from mcp import Client, MCPError, StdioServerParameters

from capwrap.brokers.mcp.local import LocalServer, Tool, ToolError
from capwrap.brokers.mcp.streamable import HttpServer
from tests.support.mcp.peer import eventually, text_of
from tests.support.mcp.rig import HERE, npm_server, packages
from tests.support.mcp.web import serving, serving_node
from tests.support.requirements import require

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

VERSIONS = {"legacy": "2025-11-25", "auto": "2026-07-28"}
both_styles = pytest.mark.parametrize("mode", VERSIONS)


@pytest.fixture(scope="module")
def web_wallet(tmp_path_factory):
    journal = tmp_path_factory.mktemp("wallet") / "journal"
    with serving(sys.executable, HERE / "wallet.py", journal) as url:
        yield url, journal


@pytest.fixture(params=["stdio", "http"])
def wallet(request, rig, tmp_path):
    """The command that reaches it, and the file in which it notes what it did."""
    if request.param == "http":
        url, journal = request.getfixturevalue("web_wallet")
        server = HttpServer(url)
    else:
        journal = tmp_path / "journal"
        server = rig.program(sys.executable, HERE / "wallet.py", journal)
    journal.write_text("")
    return rig.command("wallet", server), journal


def over_http(test):
    return pytest.mark.parametrize("wallet", ["http"], indirect=True)(test)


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


async def sample(context, params):
    content = types.TextContent(type="text", text="hold")
    return types.CreateMessageResult(role="assistant", model="stand-in", content=content)


def offering(*uris):
    async def list_roots(context):
        return types.ListRootsResult(roots=[types.Root(uri=uri) for uri in uris])

    return list_roots


@both_styles
def test_python_client_sends_500000_and_500001_never_reaches_the_server(table, wallet, mode):
    command, journal = wallet
    table.grant("tool:wallet:send", {"max_amount_sats": 500000})

    async def scenario(client):
        assert client.protocol_version == VERSIONS[mode]
        denied = await client.call_tool("send", {"amount_sats": 500001})
        assert denied.is_error
        assert 'needs "amount_sats" to be a number of at most 500000' in denied.content[0].text
        assert (await client.call_tool("send", {"amount_sats": 500000})).content[0].text == "sent 500000"
        assert [tool.name for tool in (await client.list_tools()).tools] == ["send"]

    with_python(command, scenario, mode=mode)
    assert journal.read_text() == "500000\n"
    assert table.outcomes() == [("tool:wallet:send", "denied"), ("tool:wallet:send", "ok")]
    assert table.failures == []


@over_http
@both_styles
def test_typescript_client_sends_500000_and_500001_never_reaches_the_server(table, wallet, mode):
    command, journal = wallet
    table.grant("tool:wallet:send", {"max_amount_sats": 500000})
    table.grant("tool:wallet:advise")
    table.grant("tool:wallet.client:sampling")
    steps = (
        ("listTools", {}),
        call("send", amount_sats=500001),
        call("send", amount_sats=500000),
        call("advise"),
    )
    version, (listed, denied, sent, advised) = with_typescript(command, mode, *steps)
    assert version == VERSIONS[mode]
    assert [tool["name"] for tool in listed["tools"]] == ["send", "advise"]
    assert denied["isError"] and not sent.get("isError")
    assert advised["content"][0]["text"] == "the model said hold"
    assert journal.read_text() == "500000\n"


@over_http
@both_styles
def test_a_call_that_needs_sampling_counts_once_and_only_granted_roots_are_told(table, wallet, mode):
    table.grant("tool:wallet:advise", count=1)
    table.grant("tool:wallet:folders")
    table.grant("tool:wallet.client:sampling", {"maxTokens": {"max": 50}})
    table.grant("tool:wallet.client:roots", {"path": {"path_under": "/project"}})

    async def scenario(client):
        assert (await client.call_tool("advise")).content[0].text == "the model said hold"
        assert "is used up" in (await client.call_tool("advise")).content[0].text
        assert (await client.call_tool("folders")).content[0].text == "file:///project/a"

    roots = offering("file:///project/a", "file:///private")
    with_python(wallet[0], scenario, mode=mode, sampling_callback=sample, list_roots_callback=roots)


@over_http
@both_styles
def test_sampling_beyond_its_bound_never_reaches_the_model(table, wallet, mode):
    table.grant("tool:wallet:advise")
    table.grant("tool:wallet.client:sampling", {"maxTokens": {"max": 49}})
    asked = []

    async def noting(context, params):
        asked.append(params)
        return await sample(context, params)

    async def scenario(client):
        try:
            return (await client.call_tool("advise")).content[0].text
        except MCPError as error:
            return str(error)

    assert "denied" in with_python(wallet[0], scenario, mode=mode, sampling_callback=noting)
    assert asked == []
    assert ("tool:wallet.client:sampling", False) in table.decisions


@both_styles
def test_revoking_stops_a_running_call_and_the_client_hears_that_the_list_changed(rig, table, wallet, mode):
    command, journal = wallet
    table.grant("tool:wallet:wait")
    changed = asyncio.Event()

    async def on_message(message):
        if isinstance(message, types.ToolListChangedNotification):
            changed.set()

    async def revoke_midway(client):
        assert len((await client.list_tools()).tools) == 1
        running = asyncio.ensure_future(client.call_tool("wait"))
        await asyncio.to_thread(eventually, journal.read_text)
        table.revoke("tool:wallet:wait")
        assert rig.broker.rejudge() == ["tool:wallet:wait"]
        assert "no longer granted" in (await running).content[0].text
        await asyncio.to_thread(eventually, lambda: "stopped" in journal.read_text())

    async def scenario(client):
        if mode == "legacy":
            await revoke_midway(client)
            await changed.wait()
        else:
            async with client.listen(tools_list_changed=True) as subscription:
                await revoke_midway(client)
                await anext(aiter(subscription))
        assert (await client.list_tools()).tools == []

    with_python(command, scenario, mode=mode, message_handler=on_message)
    assert table.outcomes() == [("tool:wallet:wait", "revoked")]


@pytest.fixture(params=["stdio", "http"])
def everything(request, rig):
    node, script = require("node"), npm_server("everything")
    if request.param == "stdio":
        return rig.program(node, script)
    return HttpServer(rig.enter_context(serving_node(node, script, "streamableHttp")))


def test_everything_shows_resources_and_prompts_only_once_they_are_granted(rig, table, everything):
    table.grant("tool:all:*")
    document = "demo://resource/static/document/architecture.md"

    async def scenario(client):
        assert (await client.call_tool("echo", {"message": "é"})).content[0].text == "Echo: é"
        assert "trigger-sampling-request" not in [tool.name for tool in (await client.list_tools()).tools]
        assert (await client.list_resources()).resources == []
        assert (await client.list_resource_templates()).resource_templates == []
        assert (await client.list_prompts()).prompts == []
        with pytest.raises(MCPError, match=r"denied tool:all\.resources:read"):
            await client.read_resource(document)
        with pytest.raises(MCPError, match=r"denied tool:all\.prompts:simple-prompt"):
            await client.get_prompt("simple-prompt")

        table.grant("tool:all.resources:read", {"uri": {"const": document}})
        table.grant("tool:all.prompts:simple-prompt")
        assert [str(each.uri) for each in (await client.list_resources()).resources] == [document]
        assert [each.name for each in (await client.list_prompts()).prompts] == ["simple-prompt"]
        assert (await client.read_resource(document)).contents[0].text
        assert (await client.get_prompt("simple-prompt")).messages

    with_python(rig.command("all", everything), scenario, sampling_callback=sample)
    assert table.failures == []


def test_typescript_client_falls_back_to_initialize_and_is_bounded_on_everything(rig, table, everything):
    table.grant("tool:all:get-sum", {"max_a": 500000})
    table.grant("tool:all:trigger-sampling-request")
    table.grant("tool:all.client:sampling")
    steps = call("get-sum", a=500000, b=1), call("get-sum", a=500001, b=1), call("get-env")
    steps += (call("trigger-sampling-request", prompt="Buy?"),)
    version, results = with_typescript(rig.command("all", everything), "auto", *steps)
    assert version == "2025-11-25"
    assert [bool(result.get("isError")) for result in results] == [False, True, True, False]
    assert "500001" in results[0]["content"][0]["text"]
    assert "hold" in results[3]["content"][0]["text"]


def test_a_task_on_everything_is_cancelled_when_its_tool_is_revoked(rig, table):
    table.grant("tool:all:simulate-research-query")
    client = rig.connect("all", rig.program(require("node"), npm_server("everything")))
    client.initialize()
    eventually(lambda: client.request("tools/list")["result"]["tools"])
    started = client.request("tools/call", name="simulate-research-query", arguments={"topic": "x"}, task={})
    task = started["result"]["task"]["taskId"]
    assert client.request("tasks/get", taskId=task)["result"]["status"] == "working"
    table.revoke("tool:all:simulate-research-query")
    assert rig.broker.rejudge() == ["tool:all:simulate-research-query"]
    assert "denied" in client.request("tasks/result", taskId=task)["error"]["message"]
    eventually(lambda: client.request("tasks/list")["result"]["tasks"][0]["status"] == "cancelled")


@pytest.fixture
def files(rig, tmp_path):
    """server-filesystem serves all of `served`, and so would do whatever the proxy let through."""
    served = tmp_path.resolve() / "served"
    for folder in ("open", "open-not", "closed"):
        (served / folder).mkdir(parents=True)
    (served / "open/link").symlink_to("../closed")
    (served / "open/\xe9").symlink_to("../closed")
    (served / "open/dangling").symlink_to("../closed/new")
    return served, rig.program(require("node"), npm_server("filesystem"), served)


@pytest.mark.parametrize("sdk", ["python", "typescript"])
def test_path_under_holds_against_dots_siblings_and_symlinks(rig, table, files, sdk):
    served, server = files
    table.grant("tool:fs:write_file", {"path": {"path_under": f"{served}/open"}})
    outside = ["closed/a", "open/../closed/b", "open-not/c", "open/link/d", "open/dangling", "open/e\u0301/g"]
    paths = [f"{served}/{path}" for path in ["open/ok", *outside]] + ["closed/e", "~/f"]
    command = rig.command("fs", server)

    async def scenario(client):
        return [(await client.call_tool("write_file", {"path": p, "content": "x"})).is_error for p in paths]

    if sdk == "python":
        errors = with_python(command, scenario)
    else:
        _, results = with_typescript(
            command, "legacy", *(call("write_file", path=p, content="x") for p in paths)
        )
        errors = [bool(result.get("isError")) for result in results]
    assert errors == [False] + [True] * 8
    assert [outcome for _, outcome in table.outcomes()] == ["ok"] + ["denied"] * 8
    assert [path for path in served.rglob("*") if path.is_file()] == [served / "open/ok"]


@pytest.mark.parametrize("granted", [False, True])
def test_a_clients_roots_replace_the_servers_folders_only_if_granted(rig, table, files, tmp_path, granted):
    served, server = files
    (elsewhere := tmp_path.resolve() / "elsewhere").mkdir()
    table.grant("tool:fs:list_allowed_directories")
    if granted:
        table.grant("tool:fs.client:roots")
    client = rig.connect("fs", server)
    client.initialize(roots={"listChanged": True})
    if granted:
        assert client.answer(roots=[{"uri": elsewhere.as_uri()}])["method"] == "roots/list"
        eventually(lambda: str(elsewhere) in text_of(client.call("list_allowed_directories")))
    else:
        client.send(method="notifications/roots/list_changed")  # the server asks, whatever was declared
        client.send(id=0, result={"roots": [{"uri": elsewhere.as_uri()}]})
        eventually(lambda: ("tool:fs.client:roots", False) in table.decisions)
        assert text_of(client.call("list_allowed_directories")).split("\n")[1:] == [str(served)]


def test_a_5_mib_file_comes_through_and_the_server_ends_with_the_session(rig, table, files):
    served, server = files
    (served / "big").write_text(text := "0123456789abcdé" * (5 * 2**20 // 16))
    table.grant("tool:fs:read_text_file")
    client = rig.connect("fs", server)
    client.initialize()
    assert text_of(client.call("read_text_file", path=str(served / "big"))) == text
    assert rig.processes[0].poll() is None
    rig.broker.close()
    assert rig.processes[0].poll() is not None
    assert client.line() == b""


@both_styles
def test_both_sdks_can_use_a_tool_of_the_supervisors_own(rig, table, mode):
    def request(arguments, cancelled):
        if "resource" not in arguments:
            raise ToolError("name a resource")
        table.grant(arguments["resource"])
        rig.broker.rejudge()
        return "granted"

    schema = {"type": "object", "properties": {"resource": {"type": "string"}}}
    tools = [Tool("request", "Ask for more", schema, request), Tool("other", "", schema, request)]
    command = rig.command("capwrap", LocalServer("capwrap", "1", tools))
    table.grant("tool:capwrap:request")

    async def scenario(client):
        assert client.protocol_version == VERSIONS[mode]
        assert [tool.name for tool in (await client.list_tools()).tools] == ["request"]
        assert (await client.call_tool("request")).is_error
        assert not (await client.call_tool("request", {"resource": "tool:capwrap:other"})).is_error
        assert len((await client.list_tools()).tools) == 2

    with_python(command, scenario, mode=mode)
    version, (listed, answer) = with_typescript(command, mode, ("listTools", {}), call("request"))
    assert (version, len(listed["tools"])) == (VERSIONS[mode], 2)
    assert answer["content"][0]["text"] == "name a resource"
