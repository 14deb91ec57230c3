"""The current set and the ledger, kept in step: check, count and record are one act under one lock."""

import _thread
import time
from collections.abc import Iterable
from typing import Any

from capwrap.audit import entries
from capwrap.audit.ledger import Entry, Ledger
from capwrap.authority.errors import CapwrapError
from capwrap.authority.mediator import Mediator, Verdict


class Books:
    def __init__(self, ledger: Ledger, mediator: Mediator) -> None:
        self.ledger, self.mediator = ledger, mediator
        self.lock = _thread.RLock()
        self.failure: str | None = None  # why a record that had to go ahead could not be written
        self._denials: dict[tuple[str, str], dict[str, Any]] = {}

    def decide(self, action: str, resource: str) -> Verdict:
        """Raises if the decision cannot be recorded, which refuses the act."""
        with self.lock:
            requested = self.mediator.candidate(action, resource)
            verdict = self.mediator.judge(requested, time.time())
            self.ledger.append([entries.decided(self.mediator, requested, verdict)])
            if not verdict.granted:
                denial = {"action": action, "resource": resource, "reason": verdict.reason, "count": 0}
                self._denials.setdefault((action, resource), denial)["count"] += 1
            return verdict

    def replace(self, after: Mediator) -> None:
        """Make `after` the current set. A grant is recorded first; a revocation goes ahead regardless."""
        with self.lock:
            records = [*entries.revoked(self.mediator, after), *entries.derived(after)]
            widens = any(entries.revoked(after, self.mediator))
            self.ledger.state = after.derivation.state.name
            try:
                (self.ledger.append if widens else self.note)(records)
                self.mediator = after
            finally:
                self.ledger.state = self.mediator.derivation.state.name

    def note(self, records: Iterable[Entry]) -> None:
        """Record what has happened, or must happen whether or not it can be recorded."""
        try:
            self.ledger.append(records)
        except CapwrapError as error:
            self.failure = str(error)

    def denials(self) -> list[dict[str, Any]]:
        with self.lock:
            return [dict(denial) for denial in self._denials.values()]
