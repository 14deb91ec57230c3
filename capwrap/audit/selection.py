"""Which records `capwrap log` shows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

Record = dict[str, Any]


class Selection(NamedTuple):
    """A record must pass every filter that is set, and any one of a filter's values."""

    kind: Sequence[str] = ()
    state: Sequence[str] = ()
    action: Sequence[str] = ()
    resource: Sequence[str] = ()  # parts of its text
    denied: bool = False
    since: int = 0

    def takes(self, record: Record) -> bool:
        """Nothing in `record` is trusted to have the right shape."""
        act = _act(record)
        chosen = (
            (self.kind, record["kind"]),
            (self.state, record["state"]),
            (self.action, act.get("action")),
        )
        resource = str(act.get("resource", act.get("path", "")))
        return (
            all(value in wanted for wanted, value in chosen if wanted)
            and (not self.resource or any(part in resource for part in self.resource))
            and (not self.denied or _is_denial(record))
            and not (isinstance(record["seq"], int) and record["seq"] < self.since)
        )


def _is_denial(record: Record) -> bool:
    is_turned_down = record.get("outcome" if record["kind"] == "request" else "decision") == "deny"
    return is_turned_down or record["kind"] == "refusal" or record.get("answer") in ("denied", "timeout")


def _act(record: Record) -> Record:
    for key in ("request", "requested_capability", "requested", "capability"):
        if isinstance(inner := record.get(key), dict):
            record = inner
    return record
