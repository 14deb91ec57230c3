"""The set that a worker held at any point of a ledger. Nothing else reads sets out of records."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from capwrap.authority.derive import Derivation
from capwrap.authority.mediator import Mediator, tally_key
from capwrap.authority.records import Capability
from capwrap.authority.workflow import Forbid, Need, WorkflowState

Record = dict[str, Any]


class Held(NamedTuple):
    seq: int  # of its `set` record
    mediator: Mediator
    spent: frozenset[str]  # the tally key of each capability whose count had run out

    def is_spent(self, capability: Capability) -> bool:
        return tally_key(capability) in self.spent


def replay(records: Iterable[Record]) -> Iterator[tuple[Record, Held | None]]:
    """Each record, with what its worker held once it was written. Before the first set, that is None."""
    held: dict[str, Held] = {}
    parts: dict[str, list[Record]] = {}
    principals: dict[str, str] = {}
    for record in records:
        session, kind = record["session"], record["kind"]
        before = held.get(session)
        if kind in ("start", "spawn"):
            principals[session] = record["principal"]
        elif kind in ("capability", "forbid"):
            parts.setdefault(session, []).append(record)
        elif kind == "set":
            mediator = _mediator(record, parts.pop(session, []), principals[session])
            held[session] = Held(record["seq"], mediator, before.spent if before else frozenset())
        elif before and kind == "revocation" and record.get("cause") == "count":
            held[session] = before._replace(spent=before.spent | _keys(before, record))
        if kind in ("request", "answer") and before and _is_carried_out(record):
            held[session] = before._replace(spent=before.spent - _keys(before, record["grant"]))
        yield record, held.get(session)


def _is_carried_out(record: Record) -> bool:
    return bool(record.get("grant")) and record.get("outcome") != "require-human"


def _keys(held: Held, terms: Record) -> set[str]:
    arguments = tuple(given) if isinstance(given := terms["arguments"], list) else given
    return {
        tally_key(each)
        for each in held.mediator.policy.covering(terms["action"], terms["resource"])
        if (each.resource, each.constraints.arguments) == (terms["resource"], arguments)
    }


def _mediator(closing: Record, parts: list[Record], principal: str) -> Mediator:
    granted = [
        (Capability.from_dict(each["capability"]), each["origin"])
        for each in parts
        if each["kind"] == "capability"
    ]
    forbids = tuple(_forbid(each) for each in parts if each["kind"] == "forbid")
    return Mediator(
        Derivation(
            WorkflowState(principal, closing["task_id"], closing["state"], (), forbids),
            tuple(capability for capability, _ in granted),
            forbids,
            {(each.action, each.resource): origin for each, origin in granted},
            closing["provenance"],
            max((each.expiry for each, _ in granted), default=0),
            tuple(Need(each.action, each.resource, origin) for each, origin in granted),
        )
    )


def _forbid(record: Record) -> Forbid:
    rule = Forbid(**{name: record[name] for name in Forbid._fields if name in record})
    return rule._replace(lifted=tuple((a, at) for a, at in rule.lifted), arguments=tuple(rule.arguments))
