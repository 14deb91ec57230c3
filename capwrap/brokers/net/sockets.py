"""The sockets that the broker asks for, made in the caller's network namespace.

The broker never enters a sandbox. A process that is already inside calls `make_inside` and passes the result
out. It needs CAP_NET_BIND_SERVICE there for low ports, and CAP_NET_ADMIN for a granted IP literal, which has
to become an address of the sandbox's loopback before anything can connect to it.
"""

import errno
import os
import socket
import struct

from capwrap.authority import hosts
from capwrap.brokers.net.contract import Address, SocketKind

RTM_NEWADDR = 20
NLM_F_REQUEST, NLM_F_ACK, NLM_F_CREATE = 0x1, 0x4, 0x400
IFA_LOCAL = 2
IFA_F_NODAD = 0x2
IP_FREEBIND = 15
LOOPBACK_IFINDEX = 1
_BACKLOG = 1024


def make_inside(kind: SocketKind, address: Address) -> socket.socket:
    """`make_socket`, for a sandbox's own network namespace only: it may add an address to loopback."""
    if kind == "tcp-listener" and not isinstance(address, str) and not hosts.is_loopback(address[0]):
        _add_to_loopback(address[0])
    return make_socket(kind, address)


def make_socket(kind: SocketKind, address: Address) -> socket.socket:
    """A listener or UDP socket bound to `address`, or an unconnected TCP socket of its family."""
    family = socket.AF_UNIX if isinstance(address, str) else family_of(address[0])
    sock = socket.socket(family, socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM)
    try:
        if kind == "tcp-listener":
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            # An IPv6 address that was only just added is tentative for a moment.
            sock.setsockopt(socket.SOL_IP, IP_FREEBIND, family == socket.AF_INET6)
        if kind != "tcp":
            sock.bind(address)
        if kind in ("tcp-listener", "unix-listener"):
            sock.listen(_BACKLOG)
    except BaseException:
        sock.close()
        raise
    return sock


def family_of(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def _add_to_loopback(ip: str) -> None:
    family = family_of(ip)
    packed = socket.inet_pton(family, ip)
    ifaddrmsg = struct.pack("BBBBI", family, len(packed) * 8, IFA_F_NODAD, 0, LOOPBACK_IFINDEX)
    payload = ifaddrmsg + struct.pack("HH", 4 + len(packed), IFA_LOCAL) + packed
    flags = NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
        netlink.send(struct.pack("IHHII", 16 + len(payload), RTM_NEWADDR, flags, 1, 0) + payload)
        code = -struct.unpack_from("i", netlink.recv(4096), 16)[0]
    if code not in (0, errno.EEXIST):
        raise OSError(code, f"add {ip} to the sandbox's loopback: {os.strerror(code)}")
