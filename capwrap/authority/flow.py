"""Labels: which a set of capabilities takes on, and where it could leave them.

capwrap sees no bytes of what is read. So a worker is labelled as soon as it could read a labelled path, and a
path is labelled as soon as a labelled worker could write it.
"""

from collections.abc import Iterator, Mapping

from capwrap.authority import scopes
from capwrap.authority.policy import Policy
from capwrap.authority.resources import FILE_ACTIONS, is_path, lineage, nearest, split_handle

Sources = Mapping[str, frozenset[str]]  # the labels of each path, host or tool


def readable(policy: Policy, sources: Sources) -> dict[str, str]:
    """Each label that the set can read from a path, with one such path."""
    held = {path for _, path in _paths(policy)} if sources else set()
    above = {up for path in held for up in lineage(path)}
    return {
        label: path
        for path in sources
        if path in above or (nearest(path, held) and not policy.forbidding("read", path))
        for label in sources[path]
    }


def writable(policy: Policy) -> list[str]:
    """The host paths in which the set could leave data."""
    return sorted({path for action, path in _paths(policy) if action == "write"})


def of_service(action: str, resource: str, sources: Sources) -> dict[str, str]:
    """The labels that a reply from this host or tool carries."""
    named = [each for each in sources if each.startswith("tool:") == (action == "invoke")]
    return {label: each for each in named if scopes.covers(action, each, resource) for label in sources[each]}


def _paths(policy: Policy) -> Iterator[tuple[str, str]]:
    for held in policy.capabilities:
        handle = split_handle(held.resource)
        if held.action in FILE_ACTIONS and is_path(path := handle[1] if handle else held.resource):
            yield held.action, path


def joined(*several: Sources) -> Sources:
    merged: dict[str, frozenset[str]] = {}
    for resource, labels in (pair for sources in several for pair in sources.items()):
        merged[resource] = merged.get(resource, frozenset()) | labels
    return merged
