"""Derivation: from a workflow state to the least set of capabilities that meets its needs.

The result depends on nothing but the arguments, and not on the order of needs. Needs are never merged
upwards: three files give three capabilities. A need that another covers, or that a forbid rules out, gives
none.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from capwrap.authority import provenance
from capwrap.authority.policy import Policy
from capwrap.authority.records import ACTIONS, Capability, Constraints
from capwrap.authority.resources import ALLOWED_BY, FILE_ACTIONS, lineage, within
from capwrap.authority.workflow import Forbid, Need, WorkflowState


class Derivation(NamedTuple):
    state: WorkflowState
    capabilities: tuple[Capability, ...]
    forbids: tuple[Forbid, ...]
    origins: Mapping[tuple[str, str], str]  # by action and resource
    provenance: str
    expiry: int


def derive(state: WorkflowState, expiry: int) -> Derivation:
    """Derive the state's capabilities, to lapse at `expiry`. The provenance does not depend on `expiry`."""
    forbids = tuple(sorted({_lift(rule, state.needs) for rule in state.forbids}))
    needs = _narrowest(_unforbidden(state.needs, Policy((), forbids)))
    source = provenance.digest(
        {
            "principal": state.principal,
            "task_id": state.task_id,
            "state": state.name,
            "needs": [_terms(need) for need in needs],
            "forbids": sorted({rule._replace(origin="") for rule in forbids}),
        }
    )
    capabilities = tuple(
        Capability(
            state.principal,
            need.action,
            need.resource,
            Constraints(need.arguments, state.name, state.task_id, need.time, need.count),
            "forbidden",
            expiry,
            source,
        )
        for need in needs
    )
    origins = {(need.action, need.resource): need.origin for need in needs}
    return Derivation(state, capabilities, forbids, origins, source, expiry)


def _lift(rule: Forbid, needs: Iterable[Need]) -> Forbid:
    if not rule.guard:
        return rule
    exact = {(n.action, n.resource) for n in needs if n.exact and within(n.resource, rule.resource)}
    return rule._replace(lifted=tuple(sorted(exact)))


def _unforbidden(needs: Iterable[Need], policy: Policy) -> Iterable[Need]:
    """What the forbids leave of each need: all of it, the read that it includes, or nothing."""
    for need in needs:
        if not policy.forbidding(need.action, need.resource):
            yield need
        elif need.action in FILE_ACTIONS and not policy.forbidding("read", need.resource):
            yield need._replace(action="read")


def _narrowest(needs: Iterable[Need]) -> list[Need]:
    distinct: dict[tuple[int, str, str], Need] = {}
    for need in sorted(needs, key=lambda need: need.origin):
        bounds = provenance.canonical(_terms(need)) if need.bounded else ""
        distinct.setdefault((ACTIONS.index(need.action), need.resource, bounds), need)
    unbounded = {(need.action, need.resource) for need in distinct.values() if not need.bounded}
    return [need for _, need in sorted(distinct.items()) if not _covered(need, unbounded)]


def _covered(need: Need, unbounded: set[tuple[str, str]]) -> bool:
    return any(
        (action, above) in unbounded and (need.bounded or (action, above) != (need.action, need.resource))
        for above in lineage(need.resource)
        for action in ALLOWED_BY[need.action]
    )


def _terms(need: Need) -> list[object]:
    return [need.action, need.resource, need.arguments, need.time, need.count]
