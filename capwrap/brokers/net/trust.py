"""Which authorities the host trusts: the file in SSL_CERT_FILE, or else the distribution's bundle.

The file is read once, before the command starts. It may lie where the agent can write, and an authority
added later could vouch for a false upstream. Only certificates are kept, as such files sometimes hold a key.
"""

import os
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING

from capwrap.brokers.net.contract import BrokerError
from capwrap.brokers.net.problems import cause

if TYPE_CHECKING:
    import ssl

_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_SYSTEM_DIRECTORY = "/etc/ssl/certs"
_BEGIN, _END = b"-----BEGIN CERTIFICATE-----", b"-----END CERTIFICATE-----"


class Trust:
    def __init__(self, environ: Mapping[str, str], cwd: str | None = None) -> None:
        self._own = environ.get("SSL_CERT_FILE")
        self._own_pem = _certificates(os.path.join(cwd or "", self._own)) if self._own else b""
        self._context: ssl.SSLContext | None = None
        self._lock = threading.Lock()

    def bundle(self) -> bytes:
        """The system's authorities and the user's own. OpenSSL too keeps the former beside the latter."""
        system = _system_bundle()
        return self._own_pem + (_certificates(system) if system and system != self._own else b"")

    def client_context(self) -> "ssl.SSLContext":
        import ssl

        with self._lock:
            if self._context is None:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                context.set_alpn_protocols(["http/1.1"])
                if self._own_pem:
                    context.load_verify_locations(cadata=self._own_pem.decode("ascii", "ignore"))
                # A hashed directory is read on demand, where parsing a whole bundle delays the first request.
                if _is_hashed(_SYSTEM_DIRECTORY):
                    context.load_verify_locations(capath=_SYSTEM_DIRECTORY)
                elif system := _system_bundle():
                    context.load_verify_locations(cafile=system)
                self._context = context
            return self._context


def _system_bundle() -> str | None:
    return next(filter(os.path.isfile, _SYSTEM_BUNDLES), None)


def _is_hashed(directory: str) -> bool:
    return os.path.isdir(directory) and any(name.endswith(".0") for name in os.listdir(directory))


def _certificates(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            blocks = file.read().split(_BEGIN)[1:]
    except OSError as error:
        raise BrokerError(f"cannot read the CA file {path}: {cause(error)}") from None
    if not blocks:
        raise BrokerError(f"the CA file {path} holds no PEM certificate")
    return b"".join(_BEGIN + block.partition(_END)[0] + _END + b"\n" for block in blocks)
