"""Gives a CLI what its built-in profile would, with no sandbox, so that the profile can be tried alone."""

import os
import tomllib
from pathlib import Path

from capwrap.profile.settings import copy_settings, find_endpoint, first_value, parse_home

PROFILES = Path(__file__).parents[3] / "profiles"
PLACEHOLDER = f"capwrap-placeholder-{os.urandom(16).hex()}"


def listed(value):
    return [value] if isinstance(value, str) else value


def move_to_private_home(rig):
    """Start the rig's CLI in a new home, with placeholders. Return the profile and the secrets found."""
    profile = tomllib.loads((PROFILES / f"{rig.name}.toml").read_text())
    box = rig.box
    around = dict(rig.env), str(box.home), str(box.workspace)
    private = box.mkdir(box.root / "private")
    rig.env = {name: value for name, value in rig.env.items() if name not in rig.setup.env}
    rig.env |= {name: around[0][name] for name in profile.get("env", {}).get("pass", []) if name in around[0]}
    rig.env |= {**profile.get("env", {}).get("set", {}), "HOME": str(private)}
    api = profile["api"]
    endpoint = find_endpoint(listed(api["from"]), api["default"], *around)
    if "env" in api and endpoint.host.configured:
        rig.env[api["env"]] = endpoint.url
    secrets = {}
    for name, credential in profile["credentials"].items():
        if found := first_value(listed(credential["from"]), *around):
            secrets[name], rig.env[credential["env"]] = found.value, PLACEHOLDER
    folder = os.open(private, os.O_RDONLY)
    try:
        entries = parse_home(profile["home"], rig.name)
        copy_settings(entries, str(box.home), folder, dict.fromkeys(secrets, PLACEHOLDER), secrets.values())
    finally:
        os.close(folder)
    for path in private.rglob("*"):
        os.chown(path, box.uid, box.gid)
    return profile, secrets
