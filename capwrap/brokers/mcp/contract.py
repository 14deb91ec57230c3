"""What the MCP broker is handed, and what its parts promise one another."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

Json = dict[str, Any]
Id = str | int
Standing = Literal["named", "wildcard", "later", "closed"]
Outcome = Literal["ok", "tool_error", "unfinished", "denied", "failed", "cancelled", "revoked"]

MAX_MESSAGE = 64 * 1024 * 1024
# A client's message is judged and recorded with the lock held, so these two bound a revocation's wait.
MAX_CLIENT_MESSAGE = 16 * 1024 * 1024
MAX_CLIENT_VALUES = 100_000
MAX_HELD = 64 * 1024 * 1024  # for all of a principal's connections, in requests, tasks and unread messages
MAX_BACKLOG = 8 * 1024 * 1024  # unwritten bytes at which the other side is no longer read
MAX_IN_FLIGHT = 256


class Use(NamedTuple):
    resource: str
    arguments: Json


# Is told how one call ended, after how many seconds, and why. A call is `unfinished` if the server asked for
# input, or made a task of it.
Observer = Callable[[Outcome, float, str], None]


class Verdict(Protocol):
    @property
    def granted(self) -> bool: ...

    @property
    def reason(self) -> str: ...


class Authority(Protocol):
    """The mediator, as the broker sees it. Every method is called with the broker's lock held."""

    def standing(self, resource: str) -> Standing:
        """Whether the resource is held by name, by a wildcard alone, only in another state, or not at all."""

    def would_allow(self, use: Use) -> bool:
        """`decide`, without counting or recording."""

    def still_allows(self, use: Use) -> bool:
        """Whether a use that was granted may go on. A spent count does not stop it."""

    def decide(self, use: Use) -> Verdict:
        """Check, count and record."""

    def barred(self, server: str) -> str:
        """Why no message of the client's may go to the server now; empty if one may."""

    def refused(self, resource: str, reason: str) -> None:
        """Record a denial that the broker made without asking."""

    def observer(self, use: Use) -> Observer:
        """What records this call's `tool_call_observation`. It is asked for while the server works."""

    def failed(self, server: str, reason: str) -> None:
        """Record a fault of the server, which is no denial."""


class Refusal(Exception):
    """A use that does not go ahead. The text is the reason, and has been recorded."""


class Listener(Protocol):
    """Where a link delivers. Called without the lock."""

    def from_server(self, line: bytes) -> None:
        """Take one message. Blocks while the client is behind."""

    def awaits(self, request_id: Id) -> bool:
        """Whether this request is still without an answer."""

    def unanswered(self, request_id: Id, reason: str) -> None:
        """This request will get no answer, unless it has had one."""

    def server_gone(self, reason: str) -> None: ...


class Link(Protocol):
    """One client's connection to a server."""

    needs_list: bool  # whether it must have seen a tool listed before it can carry a call of it

    @property
    def backlog(self) -> int:
        """The bytes that are queued."""

    def send(self, message: Json, line: bytes, tag: object = None) -> None:
        """Queue a message, of which `line` is the encoding. Never blocks."""

    def withdraw(self, tag: object) -> None:
        """Write no more of the message that was sent with this tag. Never blocks."""

    def wait_for_room(self) -> None: ...

    def stop(self) -> None:
        """Send nothing more, and release whoever waits for room. Never blocks."""

    def close(self) -> None:
        """After `stop`, release everything. It may wait for the server to end."""


class Server(Protocol):
    def open(self, listener: Listener) -> Link: ...
