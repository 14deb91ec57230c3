"""The broker's `Authority`, answered from a table of grants, for running the broker without a supervisor."""

import threading
from dataclasses import dataclass

from capwrap.authority import hosts, http_rules
from capwrap.brokers.net.contract import Use, Verdict


@dataclass
class Grant:
    resource: str
    rules: tuple = ()
    credential: str | None = None
    count: int | None = None

    def allows(self, use):
        if use.kind == "credential":
            named = self.credential == use.name
        else:
            named = self.credential is None and hosts.covers(self.resource, use.name)
        if not named or not self.rules:
            return named
        if not use.requests:
            return use.kind == "credential"
        return all(any(http_rules.matches(rule, each) for rule in self.rules) for each in use.requests)


class TableAuthority:
    def __init__(self, *grants):
        self.grants = list(grants)
        self.granted, self.denied, self.failures = [], [], []
        self._lock = threading.Lock()

    def mode(self, resource):
        held = [grant for grant in self.grants if hosts.covers(grant.resource, resource)]
        if any(grant.rules or grant.credential for grant in held):
            return "inspect"
        return "tunnel" if held else "refuse"

    def ports(self, host):
        named = (hosts.split(grant.resource) for grant in self.grants if not grant.resource.startswith("/"))
        return [port for pattern, port in named if hosts.covers_host(pattern, host)]

    def rules(self, resource):
        return [
            rule for grant in self.grants if hosts.covers(grant.resource, resource) for rule in grant.rules
        ]

    def would_allow(self, use):
        return any(grant.allows(use) and grant.count != 0 for grant in self.grants)

    def still_allows(self, use):
        return any(grant.allows(use) for grant in self.grants)

    def connect(self, resource, requests=()):
        return self._decide(Use("connect", resource, tuple(requests)))

    def credential(self, name, resource, requests):
        return self._decide(Use("credential", name, tuple(requests)))

    def refused(self, action, resource, reason):
        self.denied.append((resource, reason))

    def failed(self, resource, reason):
        self.failures.append((resource, reason))

    def _decide(self, use):
        with self._lock:
            for grant in self.grants:
                if grant.allows(use) and grant.count != 0:
                    grant.count = grant.count and grant.count - 1
                    self.granted.append(use)
                    return Verdict(True)
            reason = " ".join(("no grant for", use.kind, use.name, *use.requests))
            self.denied.append((use.name, reason))
            return Verdict(False, reason)
