"""The current set and the ledger, kept in step: check, count and record are one act under one lock."""

import _thread
from collections.abc import Callable, Iterable
from typing import Any

from capwrap.audit import entries
from capwrap.audit.ledger import Entry, Ledger
from capwrap.audit.refusals import Refusals
from capwrap.authority.errors import CapwrapError
from capwrap.authority.mediator import Mediator, Verdict, tally_key


class Books:
    def __init__(self, ledger: Ledger, mediator: Mediator, now: Callable[[], float], workspace: str) -> None:
        self.ledger, self.mediator, self.now = ledger, mediator, now
        self.lock = _thread.RLock()
        self.refusals = Refusals(workspace)
        self.failure: str | None = None  # why a record that had to go ahead could not be written
        self.spent: set[str] = set()
        self._uses: dict[str, int] = {}

    def judge(self, action: str, resource: str, arguments: Any = None, counted: bool = True) -> Verdict:
        """Only looks. A use that is under way has been counted already, so it asks with `counted` false."""
        with self.lock:
            requested = self.mediator.candidate(action, resource, arguments)
            return self.mediator.judge(requested, self.now(), self.spent if counted else ())

    def decide(self, action: str, resource: str, arguments: Any = None) -> Verdict:
        """Raises if the decision cannot be recorded, which refuses the act."""
        with self.lock:
            return self.record(action, resource, arguments, self.judge(action, resource, arguments))

    def record(self, action: str, resource: str, arguments: Any, verdict: Verdict, **more: Any) -> Verdict:
        """Record a verdict that was reached under the lock, and count it."""
        with self.lock:
            kind, fields = entries.decided(
                self.mediator, self.mediator.candidate(action, resource, arguments), verdict
            )
            self.ledger.append([(kind, fields | more)])
            if not verdict.granted:
                return verdict._replace(reason=self.refusals.denied(action, resource, arguments, verdict))
            if verdict.capability and (count := verdict.capability.constraints.count):
                key = tally_key(verdict.capability)
                self._uses[key] = self._uses.get(key, 0) + 1
                self.spent |= {key} if self._uses[key] >= count else set()
            return verdict

    def failed(self, action: str, resource: str, reason: str) -> None:
        """Record that a granted act failed on the other side, which is no denial."""
        with self.lock:
            self.refusals.failed(resource, reason)
            self.note([("failure", {"action": action, "resource": resource, "reason": reason})])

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
