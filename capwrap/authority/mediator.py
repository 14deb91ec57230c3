"""The one place where a request is held against the current set.

`why`, `explain`, the launch and the mount plan all ask a mediator or its policy, so they cannot disagree.
"""

from typing import NamedTuple

from capwrap.authority import provenance
from capwrap.authority.derive import Derivation
from capwrap.authority.errors import unknown
from capwrap.authority.policy import Policy
from capwrap.authority.records import (
    ACTIONS,
    Capability,
    Constraints,
    PermissionDecision,
    PermissionExpansionRequest,
)
from capwrap.authority.workflow import Forbid


class Verdict(NamedTuple):
    granted: bool
    reason: str  # names the rule that decided
    capability: Capability | None = None
    forbid: Forbid | None = None

    @property
    def grantable(self) -> bool:
        """Whether one more grant would turn this refusal into a grant."""
        return not self.granted and (self.forbid is None or self.forbid.guard)


class Mediator:
    def __init__(self, derivation: Derivation) -> None:
        self.derivation = derivation
        self.policy = Policy(derivation.capabilities, derivation.forbids)
        # The provenance fixes every field of every capability but the expiry.
        self.set_hash = provenance.digest([derivation.provenance, derivation.expiry])

    def candidate(self, action: str, resource: str, arguments: tuple[str, ...] | None = None) -> Capability:
        """The capability that an act by this state's principal would need."""
        state = self.derivation.state
        bounds = Constraints(arguments, state.name, state.task_id)
        return Capability(
            state.principal, action, resource, bounds, "forbidden", self.derivation.expiry, "requested"
        )

    def judge(self, requested: Capability, now: float) -> Verdict:
        action, resource = requested.action, requested.resource
        if action not in ACTIONS:
            return Verdict(False, unknown("action", action, ACTIONS))
        if rule := self.policy.forbidding(action, resource):
            verb = "guards" if rule.guard else "forbids"
            return Verdict(False, f"{rule.origin} {verb} {rule.action} {rule.resource}", forbid=rule)
        reason = "no capability covers it"
        for held in self.policy.covering(action, resource):
            if not (obstacle := _obstacle(held, requested, now)):
                origin = self.derivation.origins[held.action, held.resource]
                return Verdict(True, f"{origin} grants {held.action} {held.resource}", held)
            reason = f"the capability to {held.action} {held.resource} {obstacle}"
        return Verdict(False, reason)

    def mediate(self, requested: Capability, now: float) -> PermissionDecision:
        """The verdict as a full record, with the set that it was held against."""
        verdict = self.judge(requested, now)
        held = tuple(capability for capability in self.derivation.capabilities if now < capability.expiry)
        if verdict.granted:
            return PermissionDecision(requested, held, False, None, "grant")
        requirement = f"{requested.action} {requested.resource}"
        expansion = PermissionExpansionRequest(requested, held, requirement, verdict.reason, "", (), "")
        return PermissionDecision(requested, held, True, expansion, "deny")


def _obstacle(held: Capability, requested: Capability, now: float) -> str:
    """Why a capability that covers the resource still does not serve this request; empty if it does."""
    if now >= held.expiry:
        return "has expired"
    if requested.principal != held.principal:
        return "belongs to another principal"
    if requested.constraints.task_id not in (None, held.constraints.task_id):
        return "was derived for another task"
    if requested.constraints.workflow_state not in (None, held.constraints.workflow_state):
        return "was derived for another state"
    if requested.delegation == "allowed" and held.delegation != "allowed":
        return "may not be delegated"
    return ""
