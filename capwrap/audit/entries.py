"""What the ledger says about sets and decisions."""

from capwrap.audit.ledger import Entry, encoded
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


def kept_encoded(arguments: Any) -> str:
    """`kept`, as JSON. A value's `repr` is at most twice as long as its JSON, so short JSON is kept."""
    text = encoded(arguments)
    if 2 * len(text) <= _MOST_KEPT or (shorter := kept(arguments)) is arguments:
        return text
    return encoded(shorter)


def decided(mediator: Mediator, requested: Capability, verdict: Verdict) -> tuple[str, str]:
    """A decision's own fields as JSON, before and after the act's arguments. Like acts share them."""
    fields = {
        "requested": requested._replace(constraints=requested.constraints._replace(arguments=None)).to_dict(),
        "set": mediator.set_hash,
        "decision": "grant" if verdict.granted else "deny",
        "reason_required": not verdict.granted,
        "reason": verdict.reason,
    }
    before, key, after = encoded(fields).partition('{"arguments":')
    return before[1:] + key, after[len("null") : -1]


def call_begun(resource: str, arguments: Any) -> str:
    """Those fields of a `tool_call_observation` that are known before the answer, as JSON."""
    return f'"resource":{encoded(resource)},"arguments":{kept_encoded(arguments)}'


def call_ended(begun: str, outcome: str, seconds: float, reason: str) -> str:
    """All of its fields. `outcome` is a plain word."""
    digits, why = f"{int(seconds * 1e6):07}", encoded(reason) if reason else '""'
    return f'{begun},"outcome":"{outcome}","seconds":{digits[:-6]}.{digits[-6:]},"reason":{why}'


def ended(exit_code: int, error: str | None) -> Entry:
    return "end", {"exit_code": exit_code, "error": error}
