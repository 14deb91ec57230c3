"""Writing the session's two kinds of X.509 certificate in DER (RFC 5280). Nothing is ever parsed here.

Both carry the key identifiers and usages that strict verifiers, such as Python 3.13's, insist on.
"""

import _socket
import binascii
import os
import time
from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import NamedTuple

from capwrap.authority import hosts
from capwrap.brokers.net.sockets import family_of

Sign = Callable[[bytes], tuple[int, int]]  # ECDSA with SHA-256, as (r, s)

_DAY = 24 * 60 * 60
_BOOLEAN, _INTEGER, _BITS, _OCTETS, _OID, _UTF8, _SEQUENCE, _SET = 1, 2, 3, 4, 6, 12, 0x30, 0x31
_UTC_TIME, _GENERALIZED_TIME = 0x17, 0x18
_VERSION, _EXTENSIONS, _KEY_IDENTIFIER, _DNS_NAME, _IP_ADDRESS = 0xA0, 0xA3, 0x80, 0x82, 0x87
_DIGITAL_SIGNATURE, _CERTIFICATE_AND_CRL_SIGN = b"\x07\x80", b"\x01\x06"
_OIDS = {
    "commonName": "550403",
    "subjectKeyIdentifier": "551d0e",
    "keyUsage": "551d0f",
    "subjectAltName": "551d11",
    "basicConstraints": "551d13",
    "authorityKeyIdentifier": "551d23",
    "extKeyUsage": "551d25",
    "serverAuth": "2b06010505070301",
    "ecPublicKey": "2a8648ce3d0201",
    "prime256v1": "2a8648ce3d030107",
    "ecdsa-with-SHA256": "2a8648ce3d040302",
}


class Party(NamedTuple):
    name: str
    public_key: bytes  # an uncompressed P-256 point


def authority(ca: Party, sign: Sign) -> str:
    constraints = _der(_SEQUENCE, _der(_BOOLEAN, b"\xff"), _integer(0))  # a CA, with no CA below it
    extensions = [
        _extension("basicConstraints", constraints, critical=True),
        _extension("keyUsage", _der(_BITS, _CERTIFICATE_AND_CRL_SIGN), critical=True),
    ]
    return _certificate(ca, ca, extensions, sign)


def server(names: Sequence[str], public_key: bytes, ca: Party, sign: Sign) -> str:
    extensions = [
        _extension("basicConstraints", _der(_SEQUENCE), critical=True),
        _extension("keyUsage", _der(_BITS, _DIGITAL_SIGNATURE), critical=True),
        _extension("extKeyUsage", _der(_SEQUENCE, _oid("serverAuth"))),
        _extension("subjectAltName", _der(_SEQUENCE, *map(_general_name, names))),
    ]
    return _certificate(Party(names[0][:64], public_key), ca, extensions, sign)


def _certificate(subject: Party, issuer: Party, extensions: list[bytes], sign: Sign) -> str:
    algorithm, now = _der(_SEQUENCE, _oid("ecdsa-with-SHA256")), time.time()
    curve = _der(_SEQUENCE, _oid("ecPublicKey"), _oid("prime256v1"))
    identifiers = [
        _extension("subjectKeyIdentifier", _der(_OCTETS, _key_id(subject))),
        _extension("authorityKeyIdentifier", _der(_SEQUENCE, _der(_KEY_IDENTIFIER, _key_id(issuer)))),
    ]
    body = _der(
        _SEQUENCE,
        _der(_VERSION, _integer(2)),
        _integer(int.from_bytes(os.urandom(16))),
        algorithm,
        _name(issuer),
        _der(_SEQUENCE, _time(now - _DAY), _time(now + 365 * _DAY)),
        _name(subject),
        _der(_SEQUENCE, curve, _der(_BITS, b"\0", subject.public_key)),
        _der(_EXTENSIONS, _der(_SEQUENCE, *extensions, *identifiers)),
    )
    signature = _der(_BITS, b"\0", _der(_SEQUENCE, *map(_integer, sign(body))))
    whole = _der(_SEQUENCE, body, algorithm, signature)
    lines = b"".join(binascii.b2a_base64(whole[at : at + 48]) for at in range(0, len(whole), 48))
    return f"-----BEGIN CERTIFICATE-----\n{lines.decode()}-----END CERTIFICATE-----\n"


def _extension(name: str, value: bytes, critical: bool = False) -> bytes:
    return _der(_SEQUENCE, _oid(name), _der(_BOOLEAN, b"\xff") if critical else b"", _der(_OCTETS, value))


def _general_name(host: str) -> bytes:
    if hosts.is_address(host):
        return _der(_IP_ADDRESS, _socket.inet_pton(family_of(host), host))
    return _der(_DNS_NAME, host.encode())


def _name(party: Party) -> bytes:
    return _der(_SEQUENCE, _der(_SET, _der(_SEQUENCE, _oid("commonName"), _der(_UTF8, party.name.encode()))))


def _key_id(party: Party) -> bytes:
    return sha256(party.public_key).digest()[:20]


def _time(seconds: float) -> bytes:
    text = time.strftime("%Y%m%d%H%M%SZ", time.gmtime(seconds)).encode()
    return _der(_UTC_TIME, text[2:]) if text < b"2050" else _der(_GENERALIZED_TIME, text)


def _oid(name: str) -> bytes:
    return _der(_OID, bytes.fromhex(_OIDS[name]))


def _integer(value: int) -> bytes:
    return _der(_INTEGER, value.to_bytes(value.bit_length() // 8 + 1))


def _der(tag: int, *parts: bytes) -> bytes:
    content = b"".join(parts)
    length = len(content).to_bytes(max((len(content).bit_length() + 7) // 8, 1))
    return bytes([tag] if len(content) < 128 else [tag, 0x80 | len(length)]) + length + content
