"""One profile as its file spells it. Nothing here looks at the host."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from capwrap.authority import units
from capwrap.authority.host import Limits
from capwrap.authority.records import ACTIONS
from capwrap.profile import templates
from capwrap.profile.documents import Table
from capwrap.profile.options import NAME_RULE, is_name

VERSION = 1

# Who wrote an entry.
BUILT_IN = "built-in"
FILE = "file"
FLAG = "flag"

_KEYS = (
    *("version", "description", "extends", "principal", "ttl", "start"),
    *("needs", "states", "forbid", "guard", "env", "limits"),
)
_UNENFORCED_KEYS = ("expand", "credentials", "hosts", "mcp", "labels")
_UNENFORCED_ACTIONS = ("connect", "invoke")
_UNENFORCED_TERMS = ("arguments", "count", "time", "data_labels", "delegation")
_GRANT_TERMS = ("resource", "optional", "create", "library")
_FORBID_TERMS = ("resource", "optional")
_GUARD_TERMS = ("resource", "except", "files_only")


class Entry(NamedTuple):
    action: str
    resource: str
    origin: str
    author: str
    optional: bool = False
    create: bool = False
    library: bool = False  # code may be loaded from it, though not started
    excepted: tuple[str, ...] = ()
    files_only: bool = False


class State(NamedTuple):
    entries: tuple[Entry, ...]
    next: tuple[str, ...]
    origin: str


class Profile(NamedTuple):
    name: str  # as the operator would write it
    path: str
    hash: str
    author: str
    description: str
    extends: tuple[str, ...]
    principal: str | None
    ttl: int | None
    start: str | None
    needs: tuple[Entry, ...]
    states: Mapping[str, State]
    forbids: tuple[Entry, ...]
    guards: tuple[Entry, ...]
    passed: tuple[str, ...]
    variables: Mapping[str, str]
    limits: Limits
    parents: tuple["Profile", ...] = ()


def parse(top: Table, path: str, content_hash: str, author: str) -> Profile:
    if not top.data:
        top.fail("", "the profile is empty")
    if (version := top.get("version", int)) not in (None, VERSION):
        top.fail("version", f"this release reads version {VERSION}, not {version}")
    top.allow(_KEYS, _UNENFORCED_KEYS)
    env = top.table("env")
    env.allow(("pass", "set"))
    return Profile(
        name=top.file,
        path=path,
        hash=content_hash,
        author=author,
        description=top.get("description", str) or "",
        extends=tuple(top.texts("extends")),
        principal=top.text("principal"),
        ttl=top.measure("ttl", units.seconds),
        start=top.text("start"),
        needs=_section(top.table("needs"), author, _GRANT_TERMS),
        states={name: _state(name, table, author) for name, table in top.tables("states").items()},
        forbids=_section(top.table("forbid"), author, _FORBID_TERMS),
        guards=_section(top.table("guard"), author, _GUARD_TERMS),
        passed=tuple(env.texts("pass")),
        variables=_variables(env.table("set")),
        limits=_limits(top.table("limits")),
    )


def _state(name: str, table: Table, author: str) -> State:
    if not is_name(name):
        table.fail("", f"not a state's name ({NAME_RULE})")
    return State(_section(table, author, _GRANT_TERMS, "next"), tuple(table.texts("next")), table.where())


def _section(table: Table, author: str, terms: tuple[str, ...], *others: str) -> tuple[Entry, ...]:
    table.allow((*ACTIONS, *others), _UNENFORCED_ACTIONS)
    return tuple(
        entry
        for action in ACTIONS
        for item in table.get(action, list) or ()
        for entry in _entries(table, action, item, author, terms)
    )


def _entries(section: Table, action: str, item: Any, author: str, terms: tuple[str, ...]) -> Iterator[Entry]:
    if not isinstance(item, str | dict):
        section.fail(action, "an entry is a string, or a table with a resource")
    table = section.nested(action, item if isinstance(item, dict) else {})
    table.allow(terms, _UNENFORCED_TERMS)
    if isinstance(item, dict) and "resource" not in item:
        table.fail("", 'an entry has no "resource"')
    optional, create, library, files_only = (
        bool(table.get(key, bool)) for key in ("optional", "create", "library", "files_only")
    )
    if create and action != "write":
        table.fail("create", "only a write can create its path")
    if create and optional:
        table.fail("create", "a missing path is either created or optional, not both")
    excepted = tuple(table.texts("except"))
    for resource in table.texts("resource") if isinstance(item, dict) else [section.checked(action, item)]:
        try:
            templates.split(resource)
        except ValueError as error:
            table.fail("", str(error))
        yield Entry(action, resource, table.where(), author, optional, create, library, excepted, files_only)


def _variables(table: Table) -> dict[str, str]:
    for name in table.data:
        if not name or "=" in name or "\0" in name + (table.get(name, str) or ""):
            table.fail(name, "not a variable that a program could be given")
    return dict(table.data)


def _limits(table: Table) -> Limits:
    table.allow(Limits._fields)
    return Limits(
        table.positive("processes"), table.positive("open_files"), table.measure("tmp_size", units.size)
    )
