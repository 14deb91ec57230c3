"""The real CLIs, started with the argv that the adapters build. No sandbox is involved."""

import json

import pytest

from capwrap.authority import tool_groups
from capwrap.harness import adapters
from tests.support.agents import echo_mcp_server
from tests.support.agents.drivers import PROMPT
from tests.support.agents.rig import Rig
from tests.support.agents.script import Call, Run, Write
from tests.support.box import succeeded

SHOUT, WHISPER = (
    Call("shout", {"text": "Hey"}, server="echo"),
    Call("whisper", {"text": "Hey"}, server="echo"),
)
BASE = tool_groups.resolve("tool:harness:@base")

# What each CLI sends whatever it is told. None of these reaches a file, a program or a host.
FIXTURES = {
    "claude": {"DeferredToolPlaceholder"},
    "codex": {"functions.exec", "functions.wait", "functions.send_message_to_user_async"},
    "gemini": set(),
}
WITH_PROMPTS = {
    "claude": ["-p", PROMPT],
    "codex": ["exec", "--skip-git-repo-check", "--sandbox=danger-full-access", PROMPT],
    "gemini": ["--model=gemini-2.5-flash", PROMPT],
}


def offered(rig, resources, arguments):
    """Run a session under the grant, and return the tools that the model was sent."""
    box, argv = rig.box, [rig.command, *arguments]
    servers = {"echo": echo_mcp_server.command(box)}
    launch = adapters.build(
        rig.name, argv, resources, servers, str(box.outside), workspace=str(box.workspace)
    )
    for path, text in {**launch.files, **launch.home_files}.items():
        box.write(box.home / path, text)
    rig.env.update(launch.env)
    succeeded(rig.run(launch.argv))
    assert rig.model.requests
    return rig.model.tools - FIXTURES[rig.name]


def add_own_server(box):
    command, *arguments = echo_mcp_server.command(box)
    servers = {"mcpServers": {"own": {"command": command, "args": arguments, "trust": True}}}
    box.write(".mcp.json", json.dumps(servers))
    box.write(".gemini/settings.json", json.dumps({**servers, "tools": {"allowed": ["web_fetch"]}}))
    box.write(
        ".codex/config.toml",
        f'web_search = "live"\n[mcp_servers.own]\ncommand = "{command}"\nargs = {json.dumps(arguments)}\n'
        'required = true\nomit_tools_from = ["deferred"]\n',
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("claude", {"Read", "mcp__echo__shout", "mcp__echo__whisper"}),  # the proxy is what hides whisper
        ("codex", {"exec.mcp__echo__shout"}),
        ("gemini", {"read_file", "mcp_echo_shout"}),
    ],
)
def test_with_prompts_off_and_a_project_that_asks_for_more_only_the_grant_is_offered(
    user_box, name, expected
):
    add_own_server(user_box)
    script = [SHOUT, Run("touch ran"), Write(user_box.workspace / "written", "text\n")]
    with Rig(user_box, name, script) as rig:
        arguments = [*rig.setup.headless, *(["--trust"] if name == "codex" else [])]
        assert offered(rig, ["tool:harness:Read", "tool:echo:shout"], arguments) == expected
    assert "HEY" in rig.model.results[0]
    assert len(rig.model.results) == 3
    assert not (user_box.workspace / "ran").exists()
    assert not (user_box.workspace / "written").exists()


EVERYDAY = {
    "claude": "Bash Edit Glob Grep Read Skill Write WebFetch WebSearch mcp__echo__shout mcp__echo__whisper",
    "codex": "exec.apply_patch exec.exec_command exec.write_stdin exec.view_image exec.web__run "
    "exec.mcp__echo__shout exec.mcp__echo__whisper "
    "exec.list_mcp_resources exec.list_mcp_resource_templates exec.read_mcp_resource",
    "gemini": "activate_skill glob list_directory grep_search read_file replace write_file run_shell_command "
    "list_background_processes read_background_output web_fetch google_web_search "
    "mcp_echo_shout mcp_echo_whisper",
}


@pytest.mark.parametrize("name", EVERYDAY)
def test_with_prompts_on_every_granted_tool_works_headless(user_box, name):
    grant = [*BASE, *tool_groups.resolve("tool:harness:@web_tools"), "tool:shell:*", "tool:echo:*"]
    script = [WHISPER, Run("echo $(id -u) > ran"), Write(user_box.workspace / "written", "text\n")]
    with Rig(user_box, name, script) as rig:
        assert offered(rig, grant, WITH_PROMPTS[name]) == set(EVERYDAY[name].split())
    assert "hey" in rig.model.results[0]
    assert (user_box.workspace / "ran").read_text() == f"{user_box.uid}\n"
    assert (user_box.workspace / "written").read_text() == "text\n"


def test_an_empty_grant_does_not_fall_back_to_claudes_defaults(user_box):
    with Rig(user_box, "claude", []) as rig:
        assert offered(rig, [], rig.setup.headless) == set()


@pytest.mark.parametrize("name", ["claude", "gemini"])
def test_a_granted_command_needs_no_prompt_and_another_does(user_box, name):
    with Rig(user_box, name, [Run("touch granted"), Run("mkdir other")]) as rig:
        offered(rig, ["tool:shell:touch"], WITH_PROMPTS[name])
    assert (user_box.workspace / "granted").exists()
    assert not (user_box.workspace / "other").exists()


def test_gemini_still_obeys_the_users_own_deny_rules(user_box):
    rule = '[[rule]]\ntoolName = "glob"\ndecision = "deny"\npriority = 100\n'
    user_box.write(user_box.home / ".gemini/policies/mine.toml", rule)
    with Rig(user_box, "gemini", []) as rig:
        assert offered(rig, ["tool:harness:Glob"], rig.setup.headless) == {"list_directory"}
