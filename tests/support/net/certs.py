"""A certificate authority for test servers, made by the openssl command and so independent of capwrap's."""

import shutil
import ssl
import subprocess
import tempfile
import weakref
from pathlib import Path

from tests.support.requirements import require


class CertificateAuthority:
    def __init__(self, folder=None, name="test CA"):
        """With no folder, its files last as long as it does."""
        self.folder = Path(folder or tempfile.mkdtemp(prefix="capwrap-test-ca-"))
        if not folder:
            weakref.finalize(self, shutil.rmtree, self.folder)
        self.path = self.folder / "ca.pem"
        self._issued = {}
        self._request("ca", name, "basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign")
        self.pem = self.path.read_bytes()

    def server_context(self, *names):
        """A context whose certificate is valid for these DNS names and IPv4 addresses."""
        if names not in self._issued:
            stem = f"server{len(self._issued)}"
            listed = ",".join(f"IP:{name}" if name[-1].isdigit() else f"DNS:{name}" for name in names)
            signer = ("-CA", "ca.pem", "-CAkey", "ca.key")
            self._request(
                stem, "server", "basicConstraints=CA:FALSE", f"subjectAltName={listed}", signer=signer
            )
            self._issued[names] = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._issued[names].load_cert_chain(self.folder / f"{stem}.pem", self.folder / f"{stem}.key")
        return self._issued[names]

    def client_context(self):
        return ssl.create_default_context(cafile=self.path)

    def _request(self, stem, common_name, *extensions, signer=()):
        command = [require("openssl"), "req", "-x509", "-nodes", "-days", "2", "-subj", f"/CN={common_name}"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", *signer]
        command += ["-keyout", f"{stem}.key", "-out", f"{stem}.pem"]
        for extension in extensions:
            command += ["-addext", extension]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True)
