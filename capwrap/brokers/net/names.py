"""Granted names as the sandbox sees them, for programs that ignore proxy variables.

Each name gets an address of its own in 127.64.0.0/10, with a listener on each granted port, so the listener
that a connection arrives at says which resource is meant. Names known at launch go in the hosts file. Others
get their address when the stub resolver is asked for them; it forwards nothing.

A listener grants nothing, since every connection is judged. So it outlives a revocation, and a late attempt
is recorded as a denial. An address is never given to a second name.
"""

import errno
import socket
import threading
from collections.abc import Callable, Iterable

from capwrap.authority import hosts
from capwrap.brokers.net import dns
from capwrap.brokers.net.contract import Authority, BrokerError
from capwrap.brokers.net.problems import cause, inert

_FIRST_ADDRESS = 0x7F400001
Listen = Callable[[tuple[str, int], str], socket.socket]


def assign_addresses(resources: Iterable[str]) -> dict[str, str]:
    """The address of each exact name. Pure, so a hosts file can be written before there is a broker."""
    named = {hosts.split(resource)[0] for resource in resources if not resource.startswith(("/", "*"))}
    names = sorted(name for name in named if name != "localhost" and not hosts.is_address(name))
    return {name: _address(index) for index, name in enumerate(names)}


def _address(index: int) -> str:
    return socket.inet_ntoa((_FIRST_ADDRESS + index).to_bytes(4))


class Names:
    def __init__(
        self, fixed: dict[str, str], listen: Listen, drop: Callable[[socket.socket], None], most: int
    ):
        self._listen, self._drop, self._most = listen, drop, most
        self._fixed = fixed
        self._learnt: dict[str, str] = {}  # least recently asked for first
        self._assigned = len(fixed)
        self._listeners: dict[tuple[str, int], socket.socket] = {}
        self._lock = threading.Lock()

    def known(self) -> list[str]:
        with self._lock:
            return [*self._fixed, *self._learnt]

    def open(self, host: str, ports: Iterable[int]) -> str:
        """Listen on these ports of a host's address, and return the address."""
        with self._lock:
            address = self._address_of(host)
            for port in ports:
                resource = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
                self._open_port((address, port), resource)
                if host == "localhost":
                    self._open_port(("::1", port), resource)
            return address

    def _open_port(self, address: tuple[str, int], resource: str) -> None:
        try:
            if address not in self._listeners:
                self._listeners[address] = self._listen(address, resource)
        except OSError as error:
            # A host without IPv6 has no program that could use the listener.
            if ":" not in address[0] or error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                raise BrokerError(f"cannot listen for {resource} in the sandbox: {cause(error)}") from None

    def _address_of(self, host: str) -> str:
        if host == "localhost":
            return "127.0.0.1"
        if hosts.is_address(host):
            return host
        if host in self._fixed:
            return self._fixed[host]
        address = self._learnt.pop(host, None)
        if address is None:
            address = _address(self._assigned)
            self._assigned += 1
        self._learnt[host] = address
        if len(self._learnt) > self._most:
            oldest = self._learnt.pop(next(iter(self._learnt)))
            for key in [key for key in self._listeners if key[0] == oldest]:
                self._drop(self._listeners.pop(key))
        return address


class StubResolver:
    def __init__(self, authority: Authority, names: Names) -> None:
        self._authority, self._names = authority, names
        self._last_denied: tuple[str, int] | None = None

    def serve(self, sock: socket.socket) -> None:
        packet, sender = sock.recvfrom(1500)
        if question := dns.parse(packet):
            sock.sendto(self._answer(question), sender)

    def _answer(self, question: dns.Question) -> bytes:
        try:
            name = hosts.normalise_host(question.name)
        except ValueError:
            self._deny(inert(question.name, 255), question.type)
            return dns.reply(question, dns.NXDOMAIN)
        if hosts.is_address(name) or name.endswith((".in-addr.arpa", ".ip6.arpa")):
            return dns.reply(question, dns.NXDOMAIN)  # a reverse look-up asks to reach nothing
        ports = self._authority.ports(name)
        if not ports:
            self._deny(name, question.type)
            return dns.reply(question, dns.NXDOMAIN)
        try:
            return dns.reply(question, dns.NOERROR, self._names.open(name, ports))
        except BrokerError as error:
            self._authority.failed(name, str(error))
            return dns.reply(question, dns.SERVFAIL)

    def _deny(self, name: str, kind: int) -> None:
        """One look-up is usually two questions, A and AAAA, and is recorded once."""
        previous, self._last_denied = self._last_denied, None
        if previous is None or previous[0] != name or previous[1] == kind:
            self._last_denied = name, kind
            self._authority.refused("connect", name, f"{name} was looked up, and no port of it is granted")
