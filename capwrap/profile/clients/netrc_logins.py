"""Logins in the user's .netrc, which pip, uv and go fall back on."""

import netrc
import os
from collections.abc import Iterable

from capwrap.profile.clients.findings import Findings, Setting
from capwrap.profile.clients.urls import Url, basic


def add_netrc_logins(found: Findings, indexes: Iterable[Url]) -> None:
    """A `default` entry is not used: it would send a password to a host that it was never meant for."""
    path = found.around.path_from("NETRC", found.around.home / ".netrc")
    if found.around.read(path) is None:
        return
    found.secret_files.append(path)
    try:
        machines = netrc.netrc(os.fspath(path)).hosts
    except netrc.NetrcParseError as error:
        found.note(f"{path} is ignored, because it is malformed near line {error.lineno}")
        return
    for index in indexes:
        if entry := machines.get(index.netloc) or machines.get(index.host):
            user, _, password = entry
            found.login(index, "Basic", Setting(basic(user, password or ""), f"{path}: {index.host}"))
