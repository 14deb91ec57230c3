"""Finding profiles by name or file, and following `extends`."""

import os

from capwrap.authority.errors import CapwrapError, unknown
from capwrap.authority.hints import Callable, Iterable, Sequence, TypeVar
from capwrap.authority.provenance import digest_bytes
from capwrap.authority.resources import check_length
from capwrap.profile import schema
from capwrap.profile.documents import as_path, parse_toml, read_bytes
from capwrap.profile.parse_cache import parse_cached
from capwrap.profile.schema import BUILT_IN, FILE, Profile

_HERE = os.path.dirname(os.path.realpath(__file__))
_SUFFIX = ".toml"
_DEEPEST = 50
_Value = TypeVar("_Value")
Reader = Callable[[str, str], bytes]  # from a path, and its name in errors
_preloaded: dict[tuple[str, str, str], Profile] = {}  # by path, hash and author


def built_in_folder() -> str:
    """Inside the package once it is installed; beside it in a checkout."""
    packaged = f"{_HERE}/builtin"
    return packaged if os.path.isdir(packaged) else os.path.normpath(f"{_HERE}/../../profiles")


def built_in_names() -> list[str]:
    return sorted(
        name.removesuffix(_SUFFIX) for name in os.listdir(built_in_folder()) if name.endswith(_SUFFIX)
    )


def load(
    names: Iterable[str], workspace: str, home: str, cache: str = "", read: Reader = read_bytes
) -> list[Profile]:
    """`base` and the named profiles, each with its parents."""
    loader = _Loader(workspace, home, cache, read)
    return [loader.load(name, None, ()) for name in ("base", *names)]


def preload() -> None:
    """Parse the usual built-ins ahead of a fork. Each is used only while its file is unchanged."""
    for profile in flatten(load(["default"], "/", "/")):
        _preloaded[profile.path, profile.hash, profile.author] = profile


def flatten(profiles: Iterable[Profile]) -> list[Profile]:
    """Each profile once, after those that it extends."""
    found: dict[str, Profile] = {}

    def visit(profile: Profile) -> None:
        if profile.path not in found:
            for parent in profile.parents:
                visit(parent)
            found[profile.path] = profile

    for profile in profiles:
        visit(profile)
    return list(found.values())


def settings(profiles: Sequence[Profile], pick: Callable[[Profile], _Value | None]) -> list[_Value]:
    """The values that stand, in order. A profile's own value replaces those that it would inherit."""
    setters = [profile for profile in flatten(profiles) if pick(profile) is not None]
    replaced = {above.path for profile in setters for above in flatten(profile.parents)}
    return [value for each in setters if each.path not in replaced and (value := pick(each)) is not None]


class _Loader:
    def __init__(self, workspace: str, home: str, cache: str, read: Reader) -> None:
        self._read = read
        self._workspace, self._home, self._cache = workspace, home, cache
        self._built_in = built_in_folder()
        self._loaded: dict[str, Profile] = {}

    def load(self, name: str, child: Profile | None, chain: tuple[Profile, ...]) -> Profile:
        where = f"{child.name}: extends: " if child else ""
        check_length(f"{where}the profile's path", name)
        path, shown, author = self._find(as_path(name), child, where)
        real = os.path.realpath(path) if author == FILE else path
        if real in self._loaded:
            return self._loaded[real]
        if any(os.path.realpath(each.path) == real for each in chain if author == FILE):
            raise CapwrapError(f"{where}a cycle: {' -> '.join(each.name for each in chain)} -> {shown}")
        if len(chain) > _DEEPEST:
            raise CapwrapError(f"{where}profiles extend one another more than {_DEEPEST} deep")
        data = (self._read if author == FILE else read_bytes)(path, where + shown)
        digest, cached = digest_bytes(data), author == BUILT_IN and self._cache
        if not (profile := _preloaded.get((path, digest, author))):
            table = parse_cached(data, digest, shown, self._cache) if cached else parse_toml(data, shown)
            profile = schema.parse(table, path, digest, author)
        parents = tuple(self.load(each, profile, (*chain, profile)) for each in profile.extends)
        self._loaded[real] = profile._replace(parents=parents)
        return self._loaded[real]

    def _find(self, name: str, child: Profile | None, where: str) -> tuple[str, str, str]:
        """A bare name is only ever a built-in, so no file in the workspace can stand in for one."""
        if "/" not in name and "." not in name:
            if not os.path.isfile(path := f"{self._built_in}/{name}{_SUFFIX}"):
                problem = unknown("profile", name, built_in_names())
                raise CapwrapError(f"{where}{problem}. For a file, write ./{name} or {name}{_SUFFIX}")
            return path, name, BUILT_IN
        if name.startswith("~/"):
            return self._home + name[1:], name, FILE
        if not child:
            return os.path.join(self._workspace, name), name, FILE
        shown = os.path.normpath(os.path.join(os.path.dirname(child.name), name))
        return os.path.join(os.path.dirname(os.path.realpath(child.path)), name), shown, FILE
