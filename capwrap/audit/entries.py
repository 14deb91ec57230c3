"""What the ledger says about sets and decisions."""

from collections.abc import Iterator

from capwrap.audit.ledger import Entry
from capwrap.authority.lifecycle import lost
from capwrap.authority.mediator import Mediator, Verdict
from capwrap.authority.records import Capability


def derived(mediator: Mediator) -> Iterator[Entry]:
    """A set, as one record for each of its parts and then the hash by which decisions refer to it."""
    derivation = mediator.derivation
    for capability, need in zip(derivation.capabilities, derivation.needs, strict=True):
        yield "capability", {"capability": capability.to_dict(), "origin": need.origin}
    for rule in derivation.forbids:
        yield "forbid", rule._asdict()
    count = len(derivation.capabilities)
    yield "set", {"set": mediator.set_hash, "provenance": derivation.provenance, "capabilities": count}


def revoked(before: Mediator, after: Mediator) -> Iterator[Entry]:
    for action, resource, arguments in lost(before, after):
        yield "revocation", {"action": action, "resource": resource, "arguments": arguments}


def decided(mediator: Mediator, requested: Capability, verdict: Verdict) -> Entry:
    return "decision", {
        "requested": requested.to_dict(),
        "set": mediator.set_hash,
        "decision": "grant" if verdict.granted else "deny",
        "reason_required": not verdict.granted,
        "reason": verdict.reason,
    }


def ended(exit_code: int, error: str | None) -> Entry:
    return "end", {"exit_code": exit_code, "error": error}
