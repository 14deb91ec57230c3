"""What the operator asked for, as flags or as keywords of the Python API."""

from capwrap.authority.errors import CapwrapError, unknown
from capwrap.authority.hints import Mapping, NamedTuple, Sequence

AUTO = "auto"
ISOLATION = (AUTO, "namespaces", "landlock")
TIER_DEFAULT = "CAPWRAP_ISOLATION"
AMBIENT = "ambient"
_CONFINED = "25"


class Options(NamedTuple):
    profile: Sequence[str] = ()
    with_: Sequence[str] = ()
    read: Sequence[str] = ()
    write: Sequence[str] = ()
    execute: Sequence[str] = ()
    connect: Sequence[str] = ()
    invoke: Sequence[str] = ()
    state: str | None = None
    set: Mapping[str, Sequence[str]] = {}
    workflow: str | None = None
    grant: str | None = None
    fd: Sequence[str] = ()
    env: Sequence[str] = ()
    publish: Sequence[str] = ()
    home: str | None = None
    delegate: bool = False
    strict: bool = False
    ttl: str | None = None
    name: str | None = None
    ledger: str | None = None
    result: str | None = None
    isolation: str = "auto"
    allow_ambient: bool = False
    watch: bool = False


def check(options: Options) -> None:
    for flag in options.publish:
        published(flag)
    if options.isolation not in ISOLATION:
        raise CapwrapError(f"--isolation: {unknown('tier', options.isolation, ISOLATION)}")
    for flag, text in (("--name", options.name), ("--home", options.home)):
        if text is not None and not is_name(text):
            raise CapwrapError(f'{flag}: "{text}" is not a name ({NAME_RULE})')
    for flag in ("state", "workflow", "grant", "ledger", "result"):
        if getattr(options, flag) == "":
            raise CapwrapError(f"--{flag}: the value is empty")


def is_ambient(options: Options, environ: Mapping[str, str]) -> bool:
    """Whether to run unconfined. It takes the variable and the flag, so that no one slip does it."""
    if (mode := environ.get("PERMISSIONS", _CONFINED)) == _CONFINED:
        return False
    if mode != AMBIENT:
        raise CapwrapError(f'PERMISSIONS is "{mode}". Leave it unset or 25 to confine, or set it to ambient')
    if not options.allow_ambient:
        raise CapwrapError(
            "PERMISSIONS=ambient runs unconfined only with --allow-ambient. To confine, unset it"
        )
    for flag in ("strict", "watch"):
        if getattr(options, flag):
            raise CapwrapError(f"--{flag} needs a sandbox, and PERMISSIONS=ambient has none")
    return True


def published(flag: str) -> tuple[int, int]:
    """The host's port, where 0 means any, and the one inside."""
    ports = [
        int(part) if part.isascii() and part.isdecimal() and len(part) < 6 else -1 for part in flag.split(":")
    ]
    if len(ports) > 2 or not (0 <= ports[0] < 65536 and 0 < ports[-1] < 65536):
        raise CapwrapError(f'--publish: "{flag}" is not [HOSTPORT:]PORT')
    return ports[0], ports[-1]


NAME_RULE = "use up to 64 letters, digits, dots, dashes and underscores, and start with a letter or digit"


def is_name(text: str) -> bool:
    return len(text) <= 64 and text[:1].isalnum() and all(char.isalnum() or char in "._-" for char in text)
