"""Who started whom, as a ledger tells it."""

from contextlib import suppress
from typing import Any

from capwrap.audit import reading


def is_worker_of(ledger: str, session: str) -> bool:
    with suppress(reading.BrokenLedger):  # whoever shows the records comes to the same line
        return any(each["kind"] == "spawn" and each["session"] == session for _, each in reading.read(ledger))
    return False


class Family:
    """Feed it a ledger's records in order. Nothing in them is trusted to have the right shape."""

    def __init__(self, wanted: str | None) -> None:
        self._wanted = wanted
        self._chains: dict[str, Any] = {}
        self._chosen: set[str] = set()

    def note(self, record: dict[str, Any]) -> None:
        session = str(record["session"])
        if record["kind"] == "spawn":
            self._chains[session] = record.get("chain")
        if session == self._wanted or str(record["parent"]) in self._chosen:
            self._chosen.add(session)

    def is_wanted(self, record: dict[str, Any]) -> bool:
        """Whether it is of the wanted worker, or of one below it."""
        return self._wanted is None or str(record["session"]) in self._chosen

    def with_chain(self, record: dict[str, Any]) -> dict[str, Any]:
        return {"chain": self._chains.get(str(record["session"])), **record}
