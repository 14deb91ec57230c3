"""The file that a dispatcher passes with `--grant`. A grant with any fault in it grants nothing."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from capwrap.authority import tool_arguments, tool_groups, tool_sets
from capwrap.authority.errors import CapwrapError
from capwrap.authority.tool_groups import Groups
from capwrap.authority.workflow import Need
from capwrap.profile.documents import Table, parse_json, read_bytes

VERSION = 1


class ToolGrant(NamedTuple):
    path: str
    needs: tuple[Need, ...]


def read_grant(given: str, workspace: str, home: str, groups: Groups | None = None) -> ToolGrant:
    path = os.path.join(workspace, given)
    return ToolGrant(path, parse_grant(parse_json(read_bytes(path, given), given), workspace, home, groups))


def parse_grant(top: Table, workspace: str, home: str, groups: Groups | None = None) -> tuple[Need, ...]:
    if (version := top.get("version", int)) not in (None, VERSION):
        top.fail("version", f"this release reads version {VERSION}, not {version}")
    top.allow(("version", "description", "capabilities"))
    if (listed := top.get("capabilities", list)) is None:
        top.fail("", 'there is no "capabilities" list')

    def place(text: str) -> str:
        from_home = text == "~" or text.startswith("~/")
        return os.path.realpath(home + text[1:] if from_home else os.path.join(workspace, text))

    needs: list[Need] = []
    for index, item in enumerate(listed):
        key = f"capabilities[{index}]"
        if not isinstance(item, dict):
            top.fail(key, 'expected an object, such as {"op": "tool:harness:Read"}')
        needs += _needs(top.nested(key, item), place, groups)
    try:
        tool_sets.check_pointless(needs)
    except ValueError as error:
        raise CapwrapError(str(error)) from None
    return tuple(needs)


def _needs(entry: Table, place: tool_arguments.Resolver, groups: Groups | None) -> Iterator[Need]:
    entry.allow(("op", "param_constraints", "description"))
    if (op := entry.text("op")) is None:
        entry.fail("", 'there is no "op"')
    try:
        bounds = tool_arguments.parse(entry.data.get("param_constraints"), place)
        for resource in tool_groups.resolve(op.strip(), groups):
            tool_arguments.check_bounds(resource, bounds)
            yield Need("invoke", resource, entry.where(), arguments=bounds)
    except ValueError as error:
        entry.fail("", str(error))
