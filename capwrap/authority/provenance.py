"""Hashes that name a derivation or a set by its content."""

import sys

from capwrap.authority import quick_json

try:  # hashlib would load OpenSSL at every launch
    sha256 = __import__("_sha2" if sys.version_info >= (3, 12) else "_sha256").sha256
except ImportError:
    from hashlib import sha256

_WORTH_OPENSSL = 4 << 20  # bytes


def canonical(value: object) -> str:
    return quick_json.dumps(value, quick_json.COMPACT, sort_keys=True)


def digest(value: object) -> str:
    """The hash of a JSON value, whatever the order of its keys."""
    return digest_bytes(canonical(value).encode())


def digest_bytes(data: bytes) -> str:
    if len(data) > _WORTH_OPENSSL:  # which is quicker, and lets other threads run
        import hashlib

        return f"sha256:{hashlib.sha256(data).hexdigest()}"
    return f"sha256:{sha256(data).hexdigest()}"
