"""The rig itself, with no sandbox: a failure here is not capwrap's."""

import json
import socket
import subprocess
import sys

import pytest

from tests.support.agents import echo_mcp_server
from tests.support.agents.drivers import DRIVERS
from tests.support.agents.namespace import LoopbackNamespace
from tests.support.agents.rig import Rig
from tests.support.agents.script import Call, Finish, Meanwhile, Read, Run, Write
from tests.support.box import succeeded

SHELL_TOOL = {"claude": "Bash", "codex": "exec.exec_command", "gemini": "run_shell_command"}


def add_mcp_server(box, name):
    """Tell the CLI of the echo server, and return the options that it needs for that."""
    command, *arguments = echo_mcp_server.command(box)
    server = {"command": command, "args": arguments}
    if name == "claude":
        return [f"--mcp-config={json.dumps({'mcpServers': {'echo': server}})}"]
    if name == "codex":
        server["required"] = True
        return [f"--config=mcp_servers.echo.{key}={json.dumps(value)}" for key, value in server.items()]
    box.write(".gemini/settings.json", json.dumps({"mcpServers": {"echo": server}}))
    return []


@pytest.mark.parametrize("name", DRIVERS)
def test_a_real_cli_plays_every_kind_of_step(user_box, name):
    given, written = user_box.write("given.txt", "first words\n"), user_box.workspace / "written.txt"
    script = [
        Read(given),
        Meanwhile(lambda: given.write_text("second words\n")),
        Run("cat given.txt; echo uid=$(id -u)."),
        Write(written, "two\nlines\n"),
        Call("shout", {"text": "quiet words"}, server="echo"),
        Finish("All played."),
    ]
    with Rig(user_box, name, script) as rig:
        assert "All played." in succeeded(rig.headless(*add_mcp_server(user_box, name)))
    read, ran, _, called = rig.model.results
    assert "first words" in read
    assert "second words" in ran
    assert f"uid={user_box.uid}." in ran
    assert written.read_text() == "two\nlines\n"
    assert "QUIET WORDS" in called
    assert rig.model.keys == {rig.key}
    assert SHELL_TOOL[name] in rig.model.tools


def connects(network, port):
    source = f"import socket; socket.create_connection(('127.0.0.1', {port}))"
    return subprocess.run(network.wrap([sys.executable, "-c", source]), cwd="/").returncode == 0


def test_the_namespace_reaches_its_own_listener_and_not_the_hosts():
    with LoopbackNamespace() as network, socket.create_server(("127.0.0.1", 0)) as outside:
        port = outside.getsockname()[1]
        assert not connects(network, port)
        with network.listen(port):
            assert connects(network, port)


def test_the_namespace_has_no_route_out_and_its_commands_no_privilege():
    with LoopbackNamespace() as network:
        argv = network.wrap(["cat", "/proc/net/route", "/proc/self/status"])
        routes, _, status = subprocess.check_output(argv, text=True, cwd="/").partition("Name:")
    assert routes.splitlines()[1:] == []
    assert "CapEff:\t0000000000000000" in status


def test_a_port_in_use_in_the_namespace_is_an_error():
    with LoopbackNamespace() as network, network.listen(443), pytest.raises(OSError, match="port 443"):
        network.listen(443)
