"""A capability that is asked for while a session runs, resolved against the host as it is now."""

from typing import Any, NamedTuple

from capwrap.authority import exec_rules, http_rules, tool_arguments, tools
from capwrap.authority.errors import CapwrapError
from capwrap.authority.host import Host
from capwrap.authority.resources import CREDENTIAL, FILE_ACTIONS, TOOL, WORKER, is_path
from capwrap.authority.workflow import Forbid, Need
from capwrap.profile.grants import Grants
from capwrap.profile.protections import relevant
from capwrap.profile.request import Task
from capwrap.profile.schema import FLAG, Entry
from capwrap.profile.survey import Survey


class Addition(NamedTuple):
    needs: list[Need]  # the one that was asked for comes first
    guards: list[Forbid]  # those that only now have something to protect
    host: Host
    creations: dict[str, bool]


def checked_arguments(action: str, resource: str, given: Any) -> Any:
    """A request's own patterns or constraints, in the form that a capability has them."""
    try:
        if resource.startswith(TOOL):
            tools.admit(resource)
            bounds = tool_arguments.parse(given)
            if bounds and _has_pattern(bounds):
                raise ValueError("a request cannot bring a regular expression; use const, enum or prefix")
            return bounds
        if given is None:
            return None
        if action in ("read", "write") or resource.startswith(WORKER) or not _is_texts(given):
            raise ValueError("these are a list of patterns, for a command, a host or a credential")
        for pattern in given:
            (exec_rules if action == "execute" else http_rules).check(pattern)
        return tuple(given)
    except ValueError as error:
        raise CapwrapError(f"the request's arguments: {error}") from None


def resolve(need: Need, task: Task, host: Host) -> Addition:
    """Raises if nobody could grant it in this session."""
    if need.action not in FILE_ACTIONS:
        _check_service(need, task, host)
        return Addition([need], [], host, {})
    if not is_path(need.resource):
        raise CapwrapError(f"{need.resource} is not a path on the host")
    survey = Survey(host.workspace, host.home)
    if survey.find(need.resource).path != need.resource:
        raise CapwrapError(f"{need.resource} has become a symlink")
    grants = Grants(survey, task.request.environ, task.env["PATH"], {}, None, None)
    # As a literal: `create` also keeps a name from being read as a glob.
    entry = Entry(
        need.action,
        need.resource,
        need.origin,
        FLAG,
        create=True,
        arguments=need.arguments,
        count=need.count,
        time=need.time,
    )
    first, *others = grants.needs(entry)
    if grants.creations and need.action != "write":
        raise CapwrapError("it does not exist")
    needs = [need._replace(arguments=first.arguments), *others]
    grown = host._replace(
        folders={**host.folders, **survey.folders},
        links={**host.links, **survey.links},
        libraries=host.libraries | survey.libraries,
    )
    return Addition(needs, relevant(task.guards, needs), grown, grants.creations)


def _check_service(need: Need, task: Task, host: Host) -> None:
    resource = need.resource
    if resource.startswith(TOOL):
        surface = tools.parse(resource).surface
        if surface in tools.RESERVED:
            raise CapwrapError("a CLI's own tools are fixed when it starts. For a program, ask for execute")
        is_known = surface.partition(".")[0] in task.servers
    elif need.action == "invoke":
        is_known = resource.removeprefix(CREDENTIAL) in task.services.credentials and resource.startswith(
            CREDENTIAL
        )
        is_known = is_known or (resource.startswith(WORKER) and resource in task.companions)
    else:
        is_known = not is_path(resource) or resource in host.sockets
    if not is_known:
        raise CapwrapError(f"no profile of this session declares {resource}, so it would take a new one")


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(each, str) for each in value)


def _has_pattern(rules: Any) -> bool:
    """The supervisor would run it, and an agent could make it run for ever."""
    return any(
        "pattern" in each or ("each" in each and _has_pattern({"": each["each"]})) for each in rules.values()
    )
