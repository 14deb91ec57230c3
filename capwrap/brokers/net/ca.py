"""A certificate authority for one session.

Its key exists only in this process's memory and is never serialised. `ssl` loads a server's key only from a
file, so the separate key of each leaf passes through a memfd, encrypted with a password used once.
"""

import os
import threading
from typing import TYPE_CHECKING

from capwrap.brokers.net import certificates, p256

if TYPE_CHECKING:
    import ssl

_MOST_CONTEXTS = 256
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


class SessionCA:
    def __init__(self) -> None:
        self._key = p256.random_scalar()
        self._party = certificates.Party(f"capwrap session {os.urandom(8).hex()}", p256.public_key(self._key))
        self.certificate_pem = certificates.authority(self._party, lambda body: p256.sign(self._key, body))
        self._contexts: dict[str, ssl.SSLContext] = {}
        self._lock = threading.Lock()

    def server_context(self, host: str) -> "ssl.SSLContext":
        with self._lock:
            if host not in self._contexts:
                if len(self._contexts) >= _MOST_CONTEXTS:
                    del self._contexts[next(iter(self._contexts))]
                self._contexts[host] = self._context(host)
            return self._contexts[host]

    def _context(self, host: str) -> "ssl.SSLContext":
        import ssl

        password = os.urandom(32).hex().encode()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        with open(os.memfd_create("capwrap-leaf"), "wb", buffering=0) as file:
            file.write(self._leaf(host, password))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password=password)
        return context

    def _leaf(self, host: str, password: bytes) -> bytes:
        """A certificate and its encrypted key, in PEM."""
        from cryptography.hazmat.primitives import hashes
        from cryptography.hazmat.primitives import serialization as form
        from cryptography.hazmat.primitives.asymmetric import ec, utils

        signer, key = (
            ec.derive_private_key(self._key, ec.SECP256R1()),
            ec.generate_private_key(ec.SECP256R1()),
        )
        certificate = certificates.server(
            _LOOPBACK_NAMES if host in _LOOPBACK_NAMES else [host],
            key.public_key().public_bytes(form.Encoding.X962, form.PublicFormat.UncompressedPoint),
            self._party,
            lambda body: utils.decode_dss_signature(signer.sign(body, ec.ECDSA(hashes.SHA256()))),
        )
        encryption = form.BestAvailableEncryption(password)
        return certificate.encode() + key.private_bytes(
            form.Encoding.PEM, form.PrivateFormat.PKCS8, encryption
        )
