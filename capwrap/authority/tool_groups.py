"""Named sets of tools, and the one resolver from what a profile or grant says to plain resources."""

from collections.abc import Iterable, Mapping

from capwrap.authority import tools
from capwrap.authority.errors import unknown

Groups = Mapping[str, tuple[str, ...]]

_GROUP = "tool:harness:@"
_ALL_BUILT_IN = "tool:harness:*"

BASE = ("Edit", "Glob", "Grep", "Read", "Skill", "Write")
WEB = ("WebFetch", "WebSearch")
# These start agents, send messages or arrange work that outlives the session. No built-in group has one.
OUTWARD = (
    *("Agent", "CronCreate", "CronDelete", "CronList", "EnterWorktree", "ExitWorktree", "ListAgents"),
    *("RemoteTrigger", "ScheduleWakeup", "SendMessage", "Workflow"),
)
_OTHERS = (
    *("AskUserQuestion", "EnterPlanMode", "ExitPlanMode", "NotebookEdit", "ReportFindings"),
    *("TaskStop", "TodoWrite", "ToolSearch"),
)
# The `harness` surface. Tools that run commands are not in it, since a wildcard never spans surfaces.
BUILT_IN_TOOLS = (*BASE, *WEB, *OUTWARD, *_OTHERS)

BUILT_IN: Groups = {
    "base": tuple(map(tools.from_harness, BASE)),
    "web_tools": tuple(map(tools.from_harness, WEB)),
}


def define(raw: object) -> Groups:
    """Check a profile's `[groups]`. A member is a resource, a harness spelling, or `@group`."""
    if not isinstance(raw, dict):
        raise ValueError("expected a table of lists")
    groups = []
    for name, members in raw.items():
        if not (isinstance(members, list) and all(isinstance(member, str) for member in members)):
            raise ValueError(f'the group "{name}" must be a list of strings')
        if not _name(name) or _name(name) in BUILT_IN:
            raise ValueError(f'"{name}" is empty or the name of a built-in group. Choose another')
        groups.append({_name(name): tuple(_member(member.strip()) for member in members)})
    return merge(groups)


def merge(several: Iterable[Groups]) -> Groups:
    """Join profiles' groups. None may redefine another's, which would change what that one grants."""
    merged: dict[str, tuple[str, ...]] = {}
    for groups in several:
        for name, members in groups.items():
            if set(merged.setdefault(name, members)) != set(members):
                raise ValueError(f'the group "{name}" is defined twice, with different members')
    return merged


def resolve(resource: str, groups: Groups | None = None, forbid: bool = False) -> tuple[str, ...]:
    """The resources that one entry stands for, in order and each once."""
    if forbid and resource in (tools.EVERYTHING, _ALL_BUILT_IN):
        return (resource,)
    return tuple(sorted(_resolve(resource, {**BUILT_IN, **(groups or {})}, ())))


def _resolve(resource: str, groups: Groups, chain: tuple[str, ...]) -> set[str]:
    if resource == _ALL_BUILT_IN:
        return set(map(tools.from_harness, BUILT_IN_TOOLS))
    if not resource.startswith(_GROUP):
        return {str(tools.admit(resource))}
    name = _name(resource.removeprefix(_GROUP))
    if name not in groups:
        raise ValueError(unknown("group", name, groups))
    if name in chain:
        raise ValueError(f"a cycle of groups: {' -> '.join((*chain, name))}")
    return {each for member in groups[name] for each in _resolve(member, groups, (*chain, name))}


def _name(text: str) -> str:
    return text.strip().casefold()


def _member(text: str) -> str:
    if text.startswith(("@", _GROUP)):
        return _GROUP + _name(text.partition("@")[2])
    return str(tools.admit(text if tools.is_tool(text) else tools.from_harness(text)))
