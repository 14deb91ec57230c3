"""Learn from the user's own package clients which hosts they use, so that no registry's host is built in.

A client is asked only for what is built into it: its default index and where it keeps its settings. It runs
in `/`, with its settings switched off, and its answer is cached. The settings themselves are read here at
every launch. That keeps a file inside the workspace, which an agent can write, from ever choosing a host,
and keeps secrets out of the cache. An index may be asked once where its downloads are; that is cached too.
"""

import importlib
from collections.abc import Mapping
from pathlib import Path

from capwrap.profile.clients.findings import Findings
from capwrap.profile.clients.records import Client, ClientError, Credential, Host
from capwrap.profile.clients.surroundings import Surroundings

__all__ = ["NAMES", "Client", "ClientError", "Credential", "Host", "discover"]

NAMES = ("python", "node", "rust", "go", "github")


def discover(name: str, env: Mapping[str, str], home: Path, workspace: Path, cache_dir: Path) -> Client:
    """Return what the client of ecosystem `name` needs. `cache_dir` must be out of every agent's reach."""
    if name not in NAMES:
        raise ClientError(f'unknown client "{name}" (known: {", ".join(NAMES)})')
    around = Surroundings(env, home, workspace, cache_dir)
    found = Findings(name, around)
    try:
        importlib.import_module(f"{__name__}.{name}").discover(around, found)
    except ClientError as error:
        raise ClientError(f"{name}: {error}") from None
    return found.client()
