"""Which tools each state holds, given its profiles, a `--grant` and the everyday defaults."""

from collections.abc import Iterator, Mapping, Sequence

from capwrap.authority import tool_arguments, tools
from capwrap.authority.workflow import Need


def settle(
    states: Mapping[str, Sequence[Need]], grant: Sequence[Need] | None, defaults: Sequence[Need]
) -> dict[str, list[Need]]:
    """Each state's needs with its tools settled. Other needs are left as they are."""
    for needs in states.values():
        check_pointless(needs)
    named = {tools.parse(n.resource).surface for needs in states.values() for n in needs if _is_tool(n)}
    if grant is not None and named:
        return {name: [kept for n in needs for kept in _capped(n, grant)] for name, needs in states.items()}
    if grant is not None:
        added = list(grant)
    elif tools.HARNESS in named:
        added = []
    else:
        added = [
            n for n in defaults if not (tools.SHELL in named and tools.covers(tools.ANY_COMMAND, n.resource))
        ]
    return {name: [*needs, *added] for name, needs in states.items()}


def check_pointless(needs: Sequence[Need]) -> None:
    """Refuse a constraint that would never decide a call, because a broader entry passes them all."""
    free = {need.resource: need for need in needs if _is_tool(need) and not need.bounded}
    for need in needs:
        if _is_tool(need) and need.arguments is not None:
            for above in filter(free.__contains__, tools.lineage(need.resource)):
                raise ValueError(
                    f"{need.origin}: the constraints on {need.resource} would never apply, "
                    f"since {free[above].origin} grants {above} without any"
                )


def _is_tool(need: Need) -> bool:
    return need.action == "invoke" and tools.is_tool(need.resource)


def _capped(need: Need, grant: Sequence[Need]) -> Iterator[Need]:
    if not _is_tool(need):
        yield need
        return
    for cap in grant:
        if resource := _overlap(need.resource, cap.resource):
            yield need._replace(
                resource=resource, arguments=tool_arguments.both(need.arguments, cap.arguments)
            )


def _overlap(first: str, second: str) -> str | None:
    if tools.covers(first, second):
        return second
    if tools.covers(second, first):
        return first
    # The bare shell tool starts nothing by itself, so any grant of a command includes it.
    if tools.SHELL_TOOL in (first, second) and (tools.shell_command(first) or tools.shell_command(second)):
        return tools.SHELL_TOOL
    return None
