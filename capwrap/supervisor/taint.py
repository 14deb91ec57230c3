"""The labels that a circle of workers has taken on.

An agent, its sub-agents and its peers are joined by pipes in both directions, so they share one. An MCP
server has its own, and passes it on with its results.
"""

from collections.abc import Callable, Iterable, Mapping

from capwrap.audit.label_store import LabelStore
from capwrap.audit.ledger import Ledger
from capwrap.authority import flow
from capwrap.authority.policy import Policy
from capwrap.authority.resources import WORKER

# Neither leaves the task: labels follow a peer, and the other tools are capwrap's own or the CLI's.
_NO_SINKS = (WORKER, "tool:capwrap:", "tool:harness:", "tool:shell:")


class Taint:
    def __init__(self, sources: flow.Sources, store: LabelStore) -> None:
        self._declared, self._store = sources, store
        self.sources = flow.joined(sources, store.read())
        self.labels: dict[str, str] = {}  # each with where it came from
        self.on_change: Callable[[], None] = lambda: None
        self._outlets: dict[str, list[str]] = {}  # what each worker could write, by its session
        self._lifted: set[str] = set()
        self._stored: set[str] = set()

    def carried(self, action: str, resource: str, host: str = "", under_way: bool = False) -> list[str]:
        """The labels that an act would carry out. A host's own may go back to it, or no reply would pass."""
        if not self.labels or action not in ("connect", "invoke") or resource.startswith(_NO_SINKS):
            return []
        own = self._of(action, resource, host) if under_way or host or action == "connect" else {}
        return [label for label in self.labels if label not in own]

    def receive(self, ledger: Ledger, action: str, resource: str, host: str = "") -> None:
        """An act has been granted. Its labels are taken on now, before any of its reply can arrive."""
        if self.sources and action in ("connect", "invoke"):
            self.take(ledger, self._of(action, resource, host))

    def hold(self, ledger: Ledger, session: str, before: Policy, after: Policy, home: str) -> None:
        """A worker is about to get the set `after`. `home` is where its private home is stored, if it is."""
        if self._outlets:  # another session of the task, or a server, may have labelled more paths since
            self.sources = flow.joined(self._declared, self._store.read())
        found = flow.readable(after, self.sources) | dict.fromkeys(
            self.sources.get(home, ()), "its private home"
        )
        already = flow.readable(before, self.sources) if self._lifted else {}
        self._outlets[session] = [*flow.writable(after), *filter(None, [home])]
        if self.labels:
            self._mark(self._outlets[session], self.labels)
        self.take(
            ledger,
            {label: found[label] for label in found if label not in self._lifted or label not in already},
        )

    def adopt(self, ledger: Ledger, resource: str, labels: Iterable[str]) -> None:
        """From now on `resource` carries these labels too, and so does a reply from it that is under way."""
        self._declared = flow.joined(self._declared, {resource: frozenset(labels)})
        self.sources = flow.joined(self.sources, self._declared)
        self.take(ledger, dict.fromkeys(labels, resource))

    def store(self, labels: Iterable[str], session: str) -> None:
        """Label what one worker can write, with data that it was cleared to be sent."""
        if new := set(labels) - self._stored:
            self._mark(self._outlets.get(session, []), new)
            self._stored |= new

    def release(self, session: str) -> None:
        self._outlets.pop(session, None)

    def take(self, ledger: Ledger, labels: Mapping[str, str]) -> None:
        """Raises if the labels cannot be kept, which refuses whatever would have brought them."""
        if new := {label: source for label, source in labels.items() if label not in self.labels}:
            paths = sorted({path for paths in self._outlets.values() for path in paths})
            self._mark(paths, new)
            ledger.append(("label", {"label": label, "source": new[label], "paths": paths}) for label in new)
            self.labels |= new
            self._lifted -= new.keys()
            self.on_change()

    def lift(self, label: str) -> list[str]:
        """A person has cleared it. It returns only with something labelled that is not held now."""
        paths = self._store.lift(label)
        self.labels.pop(label, None)
        self._lifted.add(label)
        self.sources = flow.joined(self._declared, self._store.read())
        return paths

    def _mark(self, paths: list[str], labels: Iterable[str]) -> None:
        if paths:
            self._store.add(paths, labels)

    def _of(self, action: str, resource: str, host: str) -> dict[str, str]:
        return flow.of_service(*(("connect", host) if host else (action, resource)), self.sources)
