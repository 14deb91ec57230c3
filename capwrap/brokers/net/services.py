"""What every connection of one broker shares."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from capwrap.brokers.net.contract import Authority, Limits, Mode
from capwrap.brokers.net.credentials import Secret
from capwrap.brokers.net.dial import Dialler

if TYPE_CHECKING:
    from capwrap.brokers.net.ca import SessionCA


class Services(NamedTuple):
    authority: Authority
    dialler: Dialler
    secrets: Sequence[Secret]
    ca: "SessionCA | None"
    limits: Limits

    def mode(self, resource: str) -> Mode:
        """A credential's host stays inspected after the credential lapses, so that replies are scrubbed."""
        mode = self.authority.mode(resource)
        if mode == "tunnel" and self.has_secret(resource):
            return "inspect"
        return mode

    def has_secret(self, resource: str) -> bool:
        return any(secret.header_for(resource) for secret in self.secrets)
