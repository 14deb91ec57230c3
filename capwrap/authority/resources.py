"""How resources are spelt, and when one covers another.

A host path is absolute and free of symlinks, and stands for a file or a whole subtree. `private:NAME` is a
place that exists only for the session. `fd:NAME=PATH` is a pre-opened handle.
"""

from capwrap.authority.errors import CapwrapError
from capwrap.authority.hints import Container

LONGEST_PATH = 4096  # bytes, as in the kernel
LONGEST_ACT = 64 << 10  # bytes of a command with its words, or of a request or a tool call

PRIVATE_HOME = "private:home"
PRIVATE_TMP = "private:tmp"
PRIVATE_SHM = "private:shm"
PRIVATE_DEV = "private:dev"
PRIVATE_PROC = "private:proc"
PRIVATE_ETC = "private:etc"  # the session's own passwd, group, hosts and resolver settings
PRIVATE_GIT = "private:git"  # the user's git identity and harmless git settings
PRIVATE_CAPWRAP = "private:capwrap"  # the `capwrap` command inside, and its socket to the supervisor
PRIVATE = (
    PRIVATE_HOME,
    PRIVATE_TMP,
    PRIVATE_SHM,
    PRIVATE_DEV,
    PRIVATE_PROC,
    PRIVATE_ETC,
    PRIVATE_GIT,
    PRIVATE_CAPWRAP,
)

# All that `private:dev` holds.
DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
DEVICE_NAMES = (*DEVICES, "pts", "ptmx", "fd", "stdin", "stdout", "stderr")

CONTROL_SOCKET = "/run/capwrap/control"
TIER_VARIABLE = "CAPWRAP_TIER"  # set inside where that socket has no file to be seen

# Where a path that was granted above the ceiling is mounted. A symlink leads there from the path itself.
ANNEX_DATA = "/run/capwrap/approved/data"
ANNEX_PROGRAMS = "/run/capwrap/approved/programs"
ANNEX_TREES, ANNEX_FILES = "/trees", "/files"  # in each
_ANNEXES = tuple(f"{a}{b}/" for a in (ANNEX_DATA, ANNEX_PROGRAMS) for b in (ANNEX_TREES, ANNEX_FILES))

CREDENTIAL = "credential:"
WORKER = "worker:"
TOOL = "tool:"

# The keys in `arguments` by which a capability to execute holds only beneath another program.
HELPER_OF = "helper_of"
DESCENDANT_OF = "descendant_of"
KINSHIPS = (HELPER_OF, DESCENDANT_OF)

FILE_ACTIONS = ("read", "write", "execute")

# For each action, the granted actions that allow it: write and execute both include read.
ALLOWED_BY = {
    "read": ("read", "write", "execute"),
    "write": ("write",),
    "execute": ("execute",),
    "connect": ("connect",),
    "invoke": ("invoke",),
}
# For each action, the forbidden actions that stop it: what is hidden cannot be used at all.
STOPPED_BY = {
    "read": ("read",),
    "write": ("read", "write"),
    "execute": ("read", "execute"),
    "connect": ("read", "connect"),
    "invoke": ("invoke",),
}


def is_path(resource: str) -> bool:
    return resource.startswith("/")


def is_overlong(text: str, most: int = LONGEST_PATH) -> bool:
    return len(text) > most or (not text.isascii() and len(text.encode(errors="replace")) > most)


def check_length(what: str, text: str, most: int = LONGEST_PATH) -> None:
    if is_overlong(text, most):
        raise CapwrapError(f'{what} is longer than {most:,} bytes: "{text[:40]}..."')


def within(path: str, tree: str) -> bool:
    """Whether `path` is `tree` or lies beneath it."""
    return path == tree or path.startswith(tree if tree == "/" else tree + "/")


def parent(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def lineage(resource: str) -> list[str]:
    """The resource, then every resource that covers it, nearest first. No rule is on an overlong path."""
    found = [resource]
    if resource[:1] == "/" != resource:
        resource = resource[: LONGEST_PATH + 1]
        while resource := resource.rpartition("/")[0]:
            found.append(resource)
        found.append("/")
    return found


def nearest(path: str, trees: Container[str]) -> str | None:
    """The closest of `trees` that is `path` or lies above it."""
    while path not in trees:
        if path[:1] != "/" or path == "/":
            return None
        path = path[: LONGEST_PATH + 1].rpartition("/")[0] or "/"
    return path


def unannexed(path: str) -> str:
    """The host's name for a path inside a session."""
    if path.startswith(_ANNEXES):
        return next(path[len(annex) - 1 :] for annex in _ANNEXES if path.startswith(annex))
    return path


def handle(name: str, path: str) -> str:
    return f"fd:{name}={path}"


def split_handle(resource: str) -> tuple[str, str] | None:
    """The name and host path of a handle; None for any other resource."""
    if not resource.startswith("fd:"):
        return None
    name, _, path = resource[3:].partition("=")
    return name, path
