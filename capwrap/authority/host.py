"""What was observed of the host, as plain data, so that planning a sandbox needs no I/O."""

from collections.abc import Mapping
from typing import NamedTuple


class Limits(NamedTuple):
    processes: int | None = None
    open_files: int | None = None
    tmp_size: int | None = None


class Host(NamedTuple):
    workspace: str
    home: str  # the real home's path, where the private home appears
    home_store: str  # the folder that keeps the private home; empty for one that ends with the session
    folders: Mapping[str, bool]  # for each named path that exists, whether it is a folder
    links: Mapping[str, str]  # the symlinks on the way to granted paths, and their targets
    libraries: frozenset[str]  # trees from which code may be mapped, with or without execute
    pinned: frozenset[str]  # folders and symlinks that must stay where they are
    files: Mapping[str, str]  # files made for the session, and their text
    limits: Limits
    sockets: Mapping[str, str] = {}  # where the supervisor listens inside, and the resource that each serves
