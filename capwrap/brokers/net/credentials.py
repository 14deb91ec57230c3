"""Credentials: how one is declared, where its secret is read from, and the header that carries it.

A `Credential` holds no secret, so it can exist before a sandbox is forked. A `Secret` is made afterwards, in
the supervisor alone. It is read once, before the command starts, so the agent never gets to change the file
or the program that it comes from. No error here quotes a secret or a source's output.
"""

import binascii
import os
from collections.abc import Mapping
from typing import NamedTuple

from capwrap.authority import hosts
from capwrap.brokers.net.contract import BrokerError
from capwrap.brokers.net.problems import cause

_LONGEST_SECRET = 16 * 1024
_COMMAND_TIME = 60
_FRAMING_HEADERS = ("host", "content-length", "transfer-encoding", "connection", "upgrade")


class Credential(NamedTuple):
    name: str
    source: str
    headers: Mapping[str, str]  # canonical host pattern -> header template
    env: str | None
    placeholder: str


def declare(name: str, source: str, headers: Mapping[str, str], env: str | None = None) -> Credential:
    """Check a declaration and mint its placeholder. Raises ValueError.

    `headers` gives a template such as `Authorization: Bearer {secret}` for each host; the first host that
    covers a resource wins. `Authorization: Basic USER:{secret}` is base64-encoded when it is sent.
    """
    kind, _, where = source.partition(":")
    if kind not in ("env", "file", "command") or not where.strip():
        raise ValueError("a credential comes from env:NAME, file:PATH or command:PROGRAM ARG...")
    if not headers:
        raise ValueError("a credential needs a host")
    for template in headers.values():
        _check_template(template)
    by_host = {hosts.normalise(host): template for host, template in headers.items()}
    return Credential(name, source, by_host, env, f"capwrap-placeholder-{os.urandom(16).hex()}")


class Secret:
    def __init__(self, credential: Credential, environ: Mapping[str, str], cwd: str | None = None) -> None:
        self.name = credential.name
        self.placeholder = credential.placeholder.encode()
        try:
            value = _checked(_read(credential.source, environ, cwd))
        except ValueError as error:
            raise BrokerError(f"credential {self.name}: {error}") from None
        self._headers = {host: _render(template, value) for host, template in credential.headers.items()}
        self.echoes = dict.fromkeys(_spellings(value), self.placeholder)
        for template in credential.headers.values():
            real, shown = _render(template, value)[1], _render(template, self.placeholder)[1]
            if value not in real:
                self.echoes[real.split()[-1]] = shown.split()[-1]
                self.echoes[real.split()[-1].rstrip(b"=")] = shown.split()[-1].rstrip(b"=")

    def header_for(self, resource: str) -> tuple[bytes, bytes] | None:
        return next((header for host, header in self._headers.items() if hosts.covers(host, resource)), None)

    def is_named_by(self, header_value: bytes) -> bool:
        """Whether a request header holds this secret's placeholder, as it is or in Basic form."""
        if header_value[:6].lower() != b"basic ":
            return self.placeholder in header_value
        try:
            return self.placeholder in header_value + binascii.a2b_base64(header_value[6:])
        except binascii.Error:
            return self.placeholder in header_value


def _check_template(template: str) -> None:
    name, colon, value = template.partition(":")
    if not (colon and template.isascii() and template.isprintable()):
        raise ValueError('a header template is one line, such as "Authorization: Bearer {secret}"')
    if not name.replace("-", "").replace("_", "").isalnum() or name.lower() in _FRAMING_HEADERS:
        raise ValueError(f"{name!a} cannot be the name of a credential's header")
    if "{secret}" not in value:
        raise ValueError("the header template has no {secret}")


def _render(template: str, secret: bytes) -> tuple[bytes, bytes]:
    name, _, pattern = template.encode().partition(b":")
    value = pattern.strip().replace(b"{secret}", secret)
    if value[:6].lower() == b"basic " and b":" in value:
        value = value[:6] + binascii.b2a_base64(value[6:], newline=False)
    return name, value


def _spellings(secret: bytes) -> set[bytes]:
    """The secret as it is, and as a server would quote it in JSON or a URL."""
    in_json = secret.replace(b"\\", b"\\\\").replace(b'"', b'\\"')
    in_url = "".join(c if c.isalnum() or c in "-._~" else f"%{ord(c):02X}" for c in secret.decode())
    return {secret, in_json, in_json.replace(b"/", b"\\/"), in_url.encode()}


def _checked(raw: bytes) -> bytes:
    value = raw.strip()
    if not value:
        raise ValueError("the secret is empty")
    if len(raw) > _LONGEST_SECRET:
        raise ValueError(f"the secret is longer than {_LONGEST_SECRET} bytes")
    if not (value.isascii() and value.decode().isprintable()):
        raise ValueError("the secret must be one line of printable ASCII to go in a header")
    return value


def _read(source: str, environ: Mapping[str, str], cwd: str | None) -> bytes:
    kind, _, where = source.partition(":")
    if kind == "command":
        return _run(where, environ, cwd)
    if kind == "env":
        if where not in environ:
            raise ValueError(f"the variable {where} is not set")
        return os.fsencode(environ[where])
    if where.startswith("~/") and "HOME" in environ:
        where = environ["HOME"] + where[1:]
    try:
        with open(os.path.join(cwd or "", where), "rb") as file:
            return file.read(_LONGEST_SECRET + 1)
    except OSError as error:
        raise ValueError(f"cannot read {where}: {cause(error)}") from None


def _run(command: str, environ: Mapping[str, str], cwd: str | None) -> bytes:
    import shlex
    import subprocess

    argv = shlex.split(command)
    try:
        done = subprocess.run(
            argv, env=environ, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, timeout=_COMMAND_TIME
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"{argv[0]} did not finish in {_COMMAND_TIME} s") from None
    except OSError as error:
        raise ValueError(f"cannot run {argv[0]}: {cause(error)}") from None
    if done.returncode != 0:
        raise ValueError(f"{argv[0]} exited with status {done.returncode}; run it yourself to see why")
    return done.stdout
