"""A task's credentials: declared, unlocked in the supervisor alone, and kept out of all that goes inside."""

import os
from collections.abc import Mapping, Sequence

from capwrap.authority.errors import CapwrapError
from capwrap.authority.resources import CREDENTIAL
from capwrap.brokers.net import credentials
from capwrap.brokers.net.credentials import Credential, Secret
from capwrap.profile.service_schema import CredentialSpec
from capwrap.profile.task import Request, Task

_SHORTEST_SOUGHT = 8  # a shorter secret would be found in ordinary words


def declared(task: Task) -> list[Credential]:
    """Each credential with its placeholder. Nothing is read."""
    by_variable: dict[str, str] = {}
    found = []
    for spec in task.services.credentials.values():
        credential = _declare(spec)
        placeholder = by_variable.setdefault(spec.env, credential.placeholder) if spec.env else None
        found.append(credential._replace(placeholder=placeholder or credential.placeholder))
    return found


def unlocked(task: Task, request: Request) -> list[Secret]:
    """The secrets that some state can use. An optional one that is absent is left out."""
    invoked = {need.resource for state in task.states.values() for need in state.needs}
    secrets = []
    for credential in declared(task):
        if CREDENTIAL + credential.name not in invoked:
            continue
        if read := task.services.credentials[credential.name].read:
            secrets.append(Secret(credential, read().encode()))
        elif secret := credentials.unlock(credential, request.environ, request.workspace):
            secrets.append(secret)
    return secrets


def check_argv(argv: Sequence[str], secrets: Sequence[Secret]) -> None:
    for secret in secrets:
        if any(echo in os.fsencode(word) for echo in _sought(secret) for word in argv):
            raise CapwrapError(
                f"the command's arguments hold the secret of credential {secret.name}. "
                "Leave it out: capwrap adds it to each request"
            )


def scrubbed(env: Mapping[str, str], task: Task, secrets: Sequence[Secret]) -> dict[str, str]:
    """A variable that a flag or a profile passes may be, or hold, a credential's source."""
    sources = {source for spec in task.services.credentials.values() for source in spec.sources}
    clean = {name: value for name, value in env.items() if f"env:{name}" not in sources}
    for secret in secrets:
        placeholder = secret.credential.placeholder
        clean |= {name: placeholder for name in env if f"env:{name}" in secret.credential.sources}
        for echo in map(os.fsdecode, _sought(secret)):
            clean = {name: value.replace(echo, placeholder) for name, value in clean.items()}
        clean |= {secret.credential.env: placeholder} if secret.credential.env else {}
    return clean


def _sought(secret: Secret) -> list[bytes]:
    return [echo for echo in secret.echoes if len(echo) >= _SHORTEST_SOUGHT]


def _declare(spec: CredentialSpec) -> Credential:
    # A client's own reader stands in for the source, which is then only a description.
    sources = ("env:_",) if spec.read else spec.sources
    form = {"placeholder": spec.placeholder} if spec.placeholder else {}
    try:
        credential = credentials.declare(spec.name, sources, spec.headers, spec.env, spec.optional, **form)
    except ValueError as error:
        raise CapwrapError(f"{spec.origin}: {error}") from None
    return credential._replace(sources=()) if spec.read else credential
