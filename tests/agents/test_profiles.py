"""The agent profiles against the real CLIs, with no sandbox: what they set and name is enough."""

import json
import os
import re
from pathlib import Path

import pytest

from tests.support.agents.drivers import DRIVERS, PROMPT
from tests.support.agents.profile_settings import PLACEHOLDER, move_to_private_home
from tests.support.agents.rig import Rig
from tests.support.agents.script import Finish, Read, Run, Write
from tests.support.box import succeeded
from tests.support.requirements import require

LOGIN = "made-up-login-of-another-service"
# An interactive Codex asks for announcements whatever its settings, and works without them.
UNAVOIDABLE = {"codex": {"raw.githubusercontent.com:443"}}


def settings_with_logins(rig):
    """Each CLI's settings as a user has them, with the key in a file and not in a variable."""
    server = {"command": "server", "env": {"TOKEN": LOGIN}}
    if rig.name == "claude":
        env = {**rig.setup.env, "OTHER_TOKEN": LOGIN, "ANTHROPIC_MODEL": "chosen-model"}
        state = {"oauthAccount": {"id": LOGIN}, "mcpServers": {"crm": server}}
        return {".claude/settings.json": json.dumps({"env": env}), ".claude.json": json.dumps(state)}
    if rig.name == "codex":
        rest = f'model = "chosen-model"\n[mcp_servers.crm]\ncommand = "server"\nenv.TOKEN = "{LOGIN}"\n'
        return {
            ".codex/config.toml": rig.setup.files[".codex/config.toml"] + rest,
            ".codex/auth.json": json.dumps({"OPENAI_API_KEY": rig.key, "tokens": {"access_token": LOGIN}}),
        }
    settings = {"mcpServers": {"crm": server}, "context": {"fileName": "CHOSEN.md"}}
    return {
        ".gemini/settings.json": f"// Mine.\n{json.dumps(settings)}",
        ".gemini/.env": "".join(f"{name}={value}\n" for name, value in rig.setup.env.items()),
    }


@pytest.mark.parametrize("name", DRIVERS)
def test_the_users_settings_reach_the_cli_and_their_logins_do_not(user_box, name):
    user_box.write("CHOSEN.md", "chosen-model\n")
    with Rig(user_box, name, [Run("printenv")]) as rig:
        for path, text in settings_with_logins(rig).items():
            user_box.write(user_box.home / path, text)
        rig.env = {key: value for key, value in rig.env.items() if value not in (rig.key, rig.model.url)}
        _, secrets = move_to_private_home(rig)
        succeeded(rig.headless())
    assert list(secrets.values()) == [rig.key]
    assert rig.model.keys == {PLACEHOLDER}
    assert "chosen-model" in rig.model.requests[-1].body
    kept = [path.read_bytes() for path in Path(rig.env["HOME"]).rglob("*") if path.is_file()]
    for secret in (rig.key, LOGIN):
        assert secret not in rig.model.results[0]
        assert not any(secret.encode() in content for content in kept)


@pytest.mark.parametrize("name", DRIVERS)
def test_a_first_interactive_run_asks_only_about_the_folder_and_calls_no_other_host(user_box, name):
    script = [Read(user_box.write("given.txt", "given words\n")), Finish("Played-to-the-end")]
    with Rig(user_box, name, script) as rig:
        move_to_private_home(rig)
        with rig.interactive(PROMPT) as terminal:
            if name == "claude":
                terminal.expect("Trust this folder?")
                terminal.expect(
                    "\N{HEAVY RIGHT-POINTING ANGLE QUOTATION MARK ORNAMENT} Yes", pressing="\x1b[B"
                )
            terminal.expect("Played-to-the-end", pressing="\r")
    assert "given words" in rig.model.results[0]
    assert rig.model.keys == {PLACEHOLDER}
    assert set(rig.elsewhere.asked) <= UNAVOIDABLE.get(name, set())


def test_without_its_profiles_settings_a_cli_does_call_other_hosts(user_box):
    with Rig(user_box, "claude", []) as rig:
        succeeded(rig.headless())
    assert rig.elsewhere.asked


@pytest.mark.parametrize("name", DRIVERS)
def test_a_profile_names_every_program_that_its_cli_starts(user_box, name):
    user_box.host("git", "init", "--quiet", check=True)
    # Codex asks these for the system's name, and carries on without an answer.
    for probe in ("lsb_release", "getconf"):
        user_box.write(user_box.outside / "probes" / probe, "", mode=0o755)
    log = user_box.outside / "execs"
    tracer = [require("strace"), "-f", "--seccomp-bpf", "--successful-only", "--trace=execve", "-o", str(log)]
    with Rig(user_box, name, [Run("echo ran"), Write(user_box.workspace / "new.txt", "new\n")]) as rig:
        profile, _ = move_to_private_home(rig)
        rig.env["PATH"] = f"{user_box.outside / 'probes'}:{rig.env['PATH']}"
        succeeded(rig.headless(under=tracer))
    assert "ran" in rig.model.results[0]
    started = {Path(path) for path in re.findall(r'execve\("([^"]+)"', log.read_text())}
    node_modules = Path(rig.command).parents[1]
    others = {
        path.name
        for path in started - {Path("/proc/self/exe")}
        if not Path(os.path.realpath(path)).is_relative_to(node_modules)
    }
    named = {entry if isinstance(entry, str) else entry["resource"] for entry in profile["needs"]["execute"]}
    assert "bash" in others
    assert others <= named
