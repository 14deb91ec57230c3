"""When one resource covers another, and when a rule's arguments take in a request's."""

from typing import Any

from capwrap.authority import hosts
from capwrap.authority.resources import is_path, within


def covers(action: str, pattern: str, resource: str) -> bool:
    if is_path(pattern) or is_path(resource):
        return is_path(pattern) and within(resource, pattern)
    return hosts.covers(pattern, resource) if action == "connect" else pattern == resource


def obstacle(action: str, resource: str, granted: Any, asked: Any) -> str:
    """Why a grant's arguments do not allow those of a request; empty if they do."""
    if granted is None:
        return ""
    from capwrap.authority import http_rules

    # With no requests the whole port is asked for, which no list of rules allows.
    if asked and all(any(http_rules.matches(rule, request) for rule in granted) for request in asked):
        return ""
    return f"allows only: {', '.join(granted)}"


def strikes(action: str, resource: str, forbidden: tuple[str, ...], asked: Any) -> bool:
    """Whether a forbid's arguments may mean this request. A doubt counts against the request."""
    from capwrap.authority import http_rules

    return any(http_rules.may_match(rule, request) for rule in forbidden for request in asked or ())
