"""The network broker of one sandbox, as its supervisor sees it.

Make it after the sandbox's processes have been forked, since it reads secrets and makes the CA's key, and
start it before the command runs. Every method may be called from any thread.
"""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping

from capwrap.authority import hosts
from capwrap.brokers.net import problems, sockets
from capwrap.brokers.net.contract import (
    Address,
    Authority,
    BrokerError,
    Limits,
    MakeSocket,
    Refusal,
    SocketKind,
)
from capwrap.brokers.net.credentials import Credential, Secret
from capwrap.brokers.net.dial import Dialler, Network
from capwrap.brokers.net.entrances import Entrance, turn_away_at_once
from capwrap.brokers.net.flows import Cut, Flow
from capwrap.brokers.net.inside import PROXY_ADDRESS, RESOLVER_ADDRESS
from capwrap.brokers.net.listeners import Listeners
from capwrap.brokers.net.names import Names, StubResolver, assign_addresses
from capwrap.brokers.net.services import Services
from capwrap.brokers.net.streams import Abandoned
from capwrap.brokers.net.trust import Trust

Serve = Callable[[Entrance], None]
_CLOSE_TIME = 1.0
_DEFAULT_LIMITS, _REAL_NETWORK = Limits(), Network()


class NetworkBroker:
    def __init__(
        self,
        authority: Authority,
        make_socket: MakeSocket,
        *,
        environ: Mapping[str, str],
        cwd: str | None = None,
        credentials: Iterable[Credential] = (),
        mappings: Mapping[str, str] | None = None,
        inspects: bool = False,
        limits: Limits = _DEFAULT_LIMITS,
        network: Network = _REAL_NETWORK,
    ) -> None:
        """`environ` and `cwd` are the operator's, and `mappings` is `[hosts]`, in canonical form.

        `inspects` says that some state of the task has an HTTP rule; a credential implies it.
        """
        self._authority, self._make_socket, self._limits = authority, make_socket, limits
        secrets = [Secret(credential, environ, cwd) for credential in credentials]
        self._trust = Trust(environ, cwd)
        ca = None
        if inspects or secrets:
            from capwrap.brokers.net.ca import SessionCA

            ca = SessionCA()
        dialler = Dialler(mappings or {}, dict(environ), self._trust, limits, network)
        self._services = Services(authority, dialler, secrets, ca, limits)
        self._listeners = Listeners(lambda error: self._report_error("the listeners", error))
        self._names: Names | None = None
        self._socket_paths: set[str] = set()
        self._flows: dict[Flow, threading.Thread] = {}
        self._lock = threading.Lock()
        self._closed = False

    def ca_bundle(self) -> bytes:
        """PEM for the sandbox to trust: the session's CA, if there is one, and all that the host trusts."""
        ca = self._services.ca
        return (ca.certificate_pem if ca else b"") + self._trust.bundle()

    def start(self, resources: Iterable[str]) -> None:
        """Open the proxy port, the stub resolver and a listener for each exact resource.

        Give the resources of every state, credentials' hosts included, as for `inside.files`.
        """
        resources = list(resources)
        fixed = assign_addresses(resources)
        self._names = Names(fixed, self._listen_for, self._listeners.remove, self._limits.wildcard_names)
        self._accept(self._make("tcp-listener", PROXY_ADDRESS), "the proxy", Entrance.proxy)
        self._listeners.add(
            self._make("udp", RESOLVER_ADDRESS), StubResolver(self._authority, self._names).serve
        )
        for resource in resources:
            self.open(resource)
        for name in fixed:  # the hosts file hides these from the resolver, so a wildcard's ports open here
            wildcards = (hosts.split(each) for each in resources if each.startswith("*"))
            self._names.open(name, [port for pattern, port in wildcards if hosts.covers_host(pattern, name)])

    def open(self, resource: str) -> None:
        """Make a resource granted after `start` reachable without the proxy. Repeating it does nothing."""
        if resource.startswith("/"):
            self._open_unix(resource)
        elif self._names is not None:
            host, port = hosts.split(resource)
            known = [name for name in self._names.known() if hosts.covers_host(host, name)]
            for name in known if host.startswith("*") else [host]:
                self._names.open(name, [port])

    def publish(self, host_port: int, port: int) -> int:
        """Relay a port of the host's loopback to one inside. Returns the host's port, chosen here if 0."""
        try:
            listener = sockets.make_socket("tcp-listener", ("127.0.0.1", host_port))
        except OSError as error:
            raise BrokerError(f"cannot publish on 127.0.0.1:{host_port}: {problems.cause(error)}") from None
        self._accept(listener, f"published port {port}", lambda way: way.published(port, self._make_socket))
        return int(listener.getsockname()[1])

    def adopt(self, client: socket.socket, resource: str | None = None) -> None:
        """Take over a connection accepted elsewhere, as one to the proxy or straight to `resource`.

        This needs no `start`. It is for a sandbox that shares the host's loopback, where other programs can
        reach any listener and only the supervisor can tell which connections are the agent's.
        """
        if resource is None:
            self._spawn(client, "the proxy", Entrance.proxy)
        elif resource.startswith("/"):
            self._spawn(client, resource, lambda way: way.unix(resource, resource))
        else:
            self._spawn(client, resource, lambda way: way.direct(resource))

    def rejudge(self) -> list[str]:
        """Cut every connection that the current set no longer allows, and return their resources.

        Once this returns, the broker passes no further byte on them. It waits for no other thread.
        """
        with self._lock:
            flows = list(self._flows)
        cut = []
        for flow in flows:
            claim = flow.claim
            if claim is not None and not claim.stands(self._authority):
                flow.claim = None
                flow.cut()
                cut.append(claim.resource)
        return cut

    def close(self) -> None:
        """Stop listening and cut everything. Call it without the mediator's lock, as it waits for threads."""
        self._listeners.close()
        with self._lock:
            self._closed = True
            flows = dict(self._flows)
        for flow in flows:
            flow.cut()
        deadline = time.monotonic() + _CLOSE_TIME  # a thread inside getaddrinfo cannot be woken
        for thread in flows.values():
            thread.join(max(deadline - time.monotonic(), 0))

    def _make(self, kind: SocketKind, address: Address) -> socket.socket:
        try:
            return self._make_socket(kind, address)
        except OSError as error:
            where = address if isinstance(address, str) else f"{address[0]}:{address[1]}"
            raise BrokerError(f"cannot listen on {where} in the sandbox: {problems.cause(error)}") from None

    def _listen_for(self, address: tuple[str, int], resource: str) -> socket.socket:
        listener = self._make_socket("tcp-listener", address)
        self._accept(listener, resource, lambda way: way.direct(resource))
        return listener

    def _open_unix(self, path: str) -> None:
        if path not in self._socket_paths:
            real_path = os.path.realpath(path)
            self._accept(self._make("unix-listener", path), path, lambda way: way.unix(path, real_path))
            self._socket_paths.add(path)

    def _accept(self, listener: socket.socket, label: str, serve: Serve) -> None:
        self._listeners.add(listener, lambda sock: self._spawn(sock.accept()[0], label, serve))

    def _spawn(self, client: socket.socket, label: str, serve: Serve) -> None:
        flow = Flow(client)
        thread = threading.Thread(
            target=self._run, args=(flow, label, serve), name="capwrap-net-flow", daemon=True
        )
        with self._lock:
            if self._closed:
                client.close()
                return
            if len(self._flows) < self._limits.connections:
                thread.start()
                self._flows[flow] = thread
                return
        refusal = Refusal(f"the limit of {self._limits.connections} open connections is reached", 503)
        problems.record(self._authority, label, refusal)
        turn_away_at_once(client, refusal)

    def _run(self, flow: Flow, label: str, serve: Serve) -> None:
        try:
            serve(Entrance(self._services, flow))
        except (Cut, Abandoned, OSError):
            pass  # the agent hung up or was cut off; an upstream's errors have become UpstreamFailure
        except Exception as error:
            flow.cut()
            self._report_error(flow.claim.resource if flow.claim else label, error)
        finally:
            with self._lock:
                del self._flows[flow]
            flow.close()

    def _report_error(self, resource: str, error: Exception) -> None:
        """An unforeseen error is named by its type alone, because its text could hold a secret."""
        detail = problems.cause(error) if isinstance(error, OSError) else type(error).__name__
        try:
            self._authority.failed(resource, f"the broker dropped a connection: {detail}")
        except OSError:
            pass  # the ledger itself is what failed, and the act has been refused
