"""The files that an installed command is made of, when it is more than one."""

import os
from pathlib import Path

from capwrap.authority.errors import CapwrapError
from capwrap.profile.settings.documents import load


def installation(command: str) -> tuple[str, ...]:
    """The folders that hold `command` and what it loads; none for a command that is a single file.

    For an npm package these are its own and its dependencies', and never its neighbours'. A manifest may lie
    where an agent can write, so nothing that one names counts unless it is in the same `node_modules`.
    """
    real = Path(os.path.realpath(command))
    stores = [folder for folder in real.parents if folder.name == "node_modules"]
    if not stores:
        # Codex's own archive, in which helpers lie beside and above the program.
        root = real.parent.parent
        return (str(root),) if real.name == "codex" and (root / "codex-package.json").is_file() else ()
    inner = real.relative_to(stores[0]).parts
    found = [stores[0].joinpath(*inner[: 2 if inner[0].startswith("@") else 1])]
    for package in found:
        for name in _dependencies(package):
            if (path := _resolve(name, package, stores[-1])) and path not in found:
                found.append(path)
    return tuple(str(path) for path in found if not any(other in path.parents for other in found))


def _dependencies(package: Path) -> list[str]:
    try:
        manifest = load(str(package / "package.json"))
    except CapwrapError:
        return []
    tables = [manifest.get(key) for key in ("dependencies", "optionalDependencies")]
    return [name for table in tables if isinstance(table, dict) for name in table]


def _resolve(name: str, package: Path, store: Path) -> Path | None:
    """Look for a dependency as Node does: in each `node_modules` from the package's own upwards."""
    real = Path(os.path.realpath(package))
    for folder in (real, *real.parents):
        path = folder / "node_modules" / name
        if os.path.isfile(path / "package.json"):
            inside = store in Path(os.path.realpath(path)).parents
            return path if inside and ".." not in path.parts and store in path.parents else None
    return None
