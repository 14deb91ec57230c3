"""A certificate authority for one session.

Its key exists only in this process's memory and is never serialised. `ssl` loads a server's key only from a
file, so the separate key of the leaves passes through a memfd, encrypted with a password used once.
Certificates carry the key identifiers and usages that strict verifiers insist on.
"""

import datetime
import ipaddress
import os
import threading
from typing import TYPE_CHECKING

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from capwrap.authority import hosts

if TYPE_CHECKING:
    import ssl

_MOST_CONTEXTS = 256
_LIFETIME = datetime.timedelta(days=365)
_CLOCK_SKEW = datetime.timedelta(days=1)


class SessionCA:
    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._leaf_key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name(f"capwrap session {os.urandom(8).hex()}")
        self._contexts: dict[str, ssl.SSLContext] = {}
        self._lock = threading.Lock()
        self.certificate_pem = self._sign(
            self._builder(self._name, self._key)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_key_usage(signs_certificates=True), critical=True)
        )

    def server_context(self, host: str) -> "ssl.SSLContext":
        with self._lock:
            if host not in self._contexts:
                if len(self._contexts) >= _MOST_CONTEXTS:
                    del self._contexts[next(iter(self._contexts))]
                self._contexts[host] = self._context(self._leaf(host))
            return self._contexts[host]

    def _leaf(self, host: str) -> bytes:
        names = (
            ["localhost", "127.0.0.1", "::1"] if hosts.covers_host("localhost", _bracketed(host)) else [host]
        )
        alternatives = [
            x509.IPAddress(ipaddress.ip_address(name)) if hosts.is_address(name) else x509.DNSName(name)
            for name in names
        ]
        return self._sign(
            self._builder(_name(host[:64]), self._leaf_key)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_key_usage(signs_certificates=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.SubjectAlternativeName(alternatives), critical=False)
        )

    def _context(self, certificate: bytes) -> "ssl.SSLContext":
        import ssl

        password = os.urandom(32).hex().encode()
        key = self._leaf_key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(password),
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        with open(os.memfd_create("capwrap-leaf"), "wb", buffering=0) as file:
            file.write(certificate + key)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password=password)
        return context

    def _builder(self, subject: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        now = datetime.datetime.now(datetime.UTC)
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        return (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(self._name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - _CLOCK_SKEW)
            .not_valid_after(now + _LIFETIME)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(issuer, critical=False)
        )

    def _sign(self, builder: x509.CertificateBuilder) -> bytes:
        return builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _key_usage(signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        encipher_only=False,
        decipher_only=False,
    )
