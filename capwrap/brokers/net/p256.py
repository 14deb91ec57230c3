"""The one P-256 key pair and ECDSA signature that a launch needs (FIPS 186-5), in plain integers.

The CA's certificate must be in the sandbox before the command starts, and loading `cryptography` for it
would delay every launch that has a credential. This arithmetic does not run in constant time, so it serves
only that certificate, which is made before there is an agent to time it. `cryptography` signs all others.
"""

import os
from hashlib import sha256

_P = 2**256 - 2**224 + 2**192 + 2**96 - 1
_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
_GX = 0x6B17D1F2E12C4247F8BCE6E563A440F277037D812DEB33A0F4A13945D898C296
_GY = 0x4FE342E2FE1A7F9B8EE7EB4A7C0F9E162BCE33576B315ECECBB6406837BF51F5


def random_scalar() -> int:
    """The 256 spare bits make the bias of the reduction negligible."""
    return int.from_bytes(os.urandom(64)) % (_ORDER - 1) + 1


def public_key(private: int) -> bytes:
    """The uncompressed point."""
    x, y = _times_generator(private)
    return b"\x04" + x.to_bytes(32) + y.to_bytes(32)


def sign(private: int, message: bytes) -> tuple[int, int]:
    nonce = random_scalar()
    r = _times_generator(nonce)[0] % _ORDER
    return r, pow(nonce, -1, _ORDER) * (int.from_bytes(sha256(message).digest()) + r * private) % _ORDER


def _times_generator(scalar: int) -> tuple[int, int]:
    """Double and add, in Jacobian coordinates. Below the order, no step meets a special case."""
    x, y, z = _GX, _GY, 1
    for bit in f"{scalar:b}"[1:]:
        yy, zz = y * y % _P, z * z % _P
        s, m = 4 * x * yy % _P, 3 * (x - zz) * (x + zz) % _P
        x, z = (m * m - 2 * s) % _P, 2 * y * z % _P
        y = (m * (s - x) - 8 * yy * yy) % _P
        if bit == "1":
            zz = z * z % _P
            h, r = (_GX * zz - x) % _P, (_GY * zz * z - y) % _P
            hh = h * h % _P
            v, hhh = x * hh % _P, h * hh % _P
            x, z = (r * r - hhh - 2 * v) % _P, z * h % _P
            y = (r * (v - x) - y * hhh) % _P
    inverse = pow(z, -1, _P)
    return x * inverse**2 % _P, y * inverse**3 % _P
