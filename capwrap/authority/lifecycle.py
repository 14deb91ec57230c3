"""Where a task stands, and the set that follows from that at a given moment.

Every change of authority is a new `Standing`, derived afresh. Nothing edits a set in place.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from capwrap.authority.derive import derive
from capwrap.authority.mediator import Mediator
from capwrap.authority.records import Capability
from capwrap.authority.workflow import Need, WorkflowState


class Standing(NamedTuple):
    state: WorkflowState
    entered: float  # a need's `time` runs from here
    expiry: int  # of the whole session

    def mediator(self, now: float) -> Mediator:
        needs = list(self._needs())
        lapsed = tuple(need for need in needs if need.until is not None and need.until <= now)
        live = tuple(need for need in needs if need.until is None or now < need.until)
        return Mediator(derive(self.state._replace(needs=live), self.expiry), lapsed)

    def next_lapse(self, now: float) -> float | None:
        return min((need.until for need in self._needs() if need.until and now < need.until), default=None)

    def _needs(self) -> Iterator[Need]:
        for need in self.state.needs:
            yield need._replace(until=self.entered + need.time) if need.time else need


def lost(before: Mediator, after: Mediator) -> Iterator[tuple[str, str, Any]]:
    """The action, resource and arguments of each thing that `before` allows and `after` does not."""
    for held in before.derivation.capabilities:
        action, resource = held.action, held.resource
        kept = any(_serves(each, held) for each in after.policy.covering(action, resource))
        if not kept or after.policy.forbidding(action, resource):
            yield action, resource, held.constraints.arguments
    for rule in sorted(set(after.policy.forbids) - set(before.policy.forbids)):
        act = rule.action, rule.resource
        is_part = before.policy.allows(*act) and act not in before.derivation.origins
        if is_part and not after.policy.allows(*act):
            yield *act, None


def _serves(other: Capability, held: Capability) -> bool:
    theirs, ours = other.constraints, held.constraints
    return theirs.arguments in (None, ours.arguments) and theirs.count in (None, ours.count)
