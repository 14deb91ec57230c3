"""What the ledger says about sets and decisions."""

from capwrap.audit.ledger import Entry
from capwrap.authority.hints import Any, Iterator
from capwrap.authority.lifecycle import lost
from capwrap.authority.mediator import Mediator, Verdict
from capwrap.authority.provenance import digest_bytes
from capwrap.authority.records import Capability

_MOST_KEPT = 8192  # characters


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


def gained(before: Mediator, after: Mediator) -> Iterator[Entry]:
    """What a change adds. The first set is all gain, and its own records say so."""
    for action, resource, arguments in lost(after, before) if before.derivation.capabilities else ():
        yield "expansion", {"action": action, "resource": resource, "arguments": arguments}


def spent(capability: Capability) -> Entry:
    act = {"action": capability.action, "resource": capability.resource}
    return "revocation", act | {"arguments": capability.constraints.arguments, "cause": "count"}


def kept(arguments: Any) -> Any:
    """A tool call's arguments may run to megabytes. Past a limit, a record has their hash in their place."""
    if isinstance(arguments, dict) and len(text := repr(arguments)) > _MOST_KEPT:
        return {"sha256": digest_bytes(text.encode(errors="replace"))}
    return arguments


def decided(mediator: Mediator, requested: Capability, verdict: Verdict) -> Entry:
    """`requested` is written as its `to_dict` would, which is too slow for the path of every call."""
    principal, action, resource, bounds, delegation, expiry, provenance = requested
    arguments, state, task_id, time, count, labels = bounds
    return "decision", {
        "requested": {
            "principal": principal,
            "action": action,
            "resource": resource,
            "constraints": {
                "arguments": list(arguments) if isinstance(arguments, tuple) else kept(arguments),
                "workflow_state": state,
                "task_id": task_id,
                "time": time,
                "count": count,
                "data_labels": None if labels is None else list(labels),
            },
            "delegation": delegation,
            "expiry": expiry,
            "provenance": provenance,
        },
        "set": mediator.set_hash,
        "decision": "grant" if verdict.granted else "deny",
        "reason_required": not verdict.granted,
        "reason": verdict.reason,
    }


def ended(exit_code: int, error: str | None) -> Entry:
    return "end", {"exit_code": exit_code, "error": error}
