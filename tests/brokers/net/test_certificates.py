"""The session's certificates and curve arithmetic, checked by OpenSSL and cryptography."""

import socket
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils
from hypothesis import example, given
from hypothesis import strategies as st

from capwrap.brokers.net import p256
from capwrap.brokers.net.ca import SessionCA
from tests.support.net.servers import Server, echo

ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551


@given(st.integers(1, ORDER - 1), st.binary(max_size=8))
@example(1, b"")
@example(ORDER - 1, b"")
@example(ORDER - 2, b"")
def test_keys_and_signatures_agree_with_cryptography(private, message):
    public = ec.derive_private_key(private, ec.SECP256R1()).public_key()
    point = public.public_bytes(serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint)
    assert p256.public_key(private) == point
    public.verify(
        utils.encode_dss_signature(*p256.sign(private, message)), message, ec.ECDSA(hashes.SHA256())
    )


def test_the_authority_signs_itself_and_can_have_none_below_it():
    certificate = x509.load_pem_x509_certificate(SessionCA().certificate_pem.encode())
    certificate.verify_directly_issued_by(certificate)
    constraints = certificate.extensions.get_extension_for_class(x509.BasicConstraints)
    assert (constraints.critical, constraints.value.ca, constraints.value.path_length) == (True, True, 0)


@pytest.mark.parametrize("host", ["api.test", "a" * 63 + ".long.test", "192.0.2.7", "fd00::7", "localhost"])
def test_a_certificate_is_valid_for_its_host_and_its_session_only(host):
    ours, other = SessionCA(), SessionCA()

    def handshake(ca, name):
        context = ssl.create_default_context(cadata=ca.certificate_pem)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        with context.wrap_socket(
            socket.create_connection(("127.0.0.1", server.port)), server_hostname=name
        ) as sock:
            return sock.version()

    with Server(echo, tls=ours.server_context(host)) as server:
        assert handshake(ours, host) == "TLSv1.3"
        for ca, name in ((ours, "other.test"), (other, host)):
            with pytest.raises(ssl.SSLCertVerificationError):
                handshake(ca, name)
