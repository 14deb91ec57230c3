"""From a task to the sandbox and the worker of its tier."""

from capwrap.authority.errors import CapwrapError
from capwrap.authority.hints import TYPE_CHECKING
from capwrap.sandbox.enforcement import LANDLOCK
from capwrap.sandbox.sandbox import Sandbox
from capwrap.supervisor.owner import fork_sandbox
from capwrap.supervisor.prepare import Prepared

if TYPE_CHECKING:
    from capwrap.supervisor.worker import Worker


def probe_namespaces() -> str:
    """Why this host cannot run the `namespaces` tier, by a real try. For a caller with one thread."""
    sandbox = fork_sandbox()
    try:
        return hindrance(sandbox)
    finally:
        sandbox.close()


def hindrance(sandbox: Sandbox) -> str:
    try:
        sandbox.await_ready()
    except CapwrapError as error:
        return str(error)
    return ""


def settled(first: Sandbox, prepared: Prepared) -> Sandbox:
    """The first sandbox is forked before any profile is read, so it may be of the wrong tier."""
    if prepared.enforcement.tier != LANDLOCK:
        return first
    from capwrap.supervisor.nursery import spawn_sandbox

    first.close()
    return spawn_sandbox(prepared)


def worker_class(prepared: Prepared) -> "type[Worker]":
    if prepared.enforcement.tier == LANDLOCK:
        from capwrap.supervisor.landlocked import LandlockedWorker

        return LandlockedWorker
    from capwrap.supervisor.worker import Worker

    return Worker
