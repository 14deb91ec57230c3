"""What the agent profiles set is enough for a first interactive run, and leaves no side traffic."""

import json
import tomllib
from pathlib import Path

import pytest

from capwrap.profile.clients.toml_values import dumps
from tests.support.agents.drivers import DRIVERS, PROMPT
from tests.support.agents.rig import Rig
from tests.support.agents.script import Finish, Read
from tests.support.box import succeeded

PROFILES = Path(__file__).parents[3] / "profiles"


def apply_settings(rig, name):
    """Give the CLI its profile's variables and settings, and return the profile."""
    profile = tomllib.loads((PROFILES / f"{name}.toml").read_text().replace("{placeholder}", rig.key))
    rig.env |= profile.get("env", {}).get("set", {})
    for entry in profile["home"]:
        path = rig.box.home / entry["file"].removeprefix("~/")
        load, dump = (tomllib.loads, dumps) if path.suffix == ".toml" else (json.loads, json.dumps)
        before = load(path.read_text()) if path.exists() else {}
        rig.box.write(path, dump(before | entry.get("set", {})))
    return profile


@pytest.mark.parametrize("name", DRIVERS)
def test_a_first_interactive_run_asks_only_about_the_folder_and_calls_no_other_host(user_box, name):
    script = [Read(user_box.write("given.txt", "given words\n")), Finish("Played-to-the-end")]
    with Rig(user_box, name, script, key="made-up-0123456789-capwrap-placeholder") as rig:
        profile = apply_settings(rig, name)
        with rig.interactive(PROMPT) as terminal:
            if name == "claude":
                terminal.expect("Trust this folder?")
                terminal.expect(
                    "\N{HEAVY RIGHT-POINTING ANGLE QUOTATION MARK ORNAMENT} Yes", pressing="\x1b[B"
                )
            terminal.expect("Played-to-the-end", pressing="\r")
    assert "given words" in rig.model.results[0]
    assert rig.model.keys == {rig.key}
    assert set(rig.elsewhere.asked) <= set(profile.get("quiet", {}).get("connect", []))


def test_without_its_profiles_settings_a_cli_does_call_other_hosts(user_box):
    with Rig(user_box, "claude", []) as rig:
        succeeded(rig.headless())
    assert rig.elsewhere.asked
