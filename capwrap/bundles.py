"""The bytecode of many of capwrap's modules in one file, so that a launch need not import them one by one.

Finding and opening a hundred modules takes longer than running them. A bundle lies in `__pycache__`, so
only those who could change the bytecode itself can write it. It is checked as bytecode is: by the magic
number, and by the time and size of every source. Without a sound one, the usual import does the work.
"""

import marshal
import os
import sys
from _frozen_importlib import ModuleSpec
from _frozen_importlib_external import MAGIC_NUMBER, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType

_FOLDER = os.path.dirname(__file__)
_KEY = MAGIC_NUMBER + os.fsencode(_FOLDER) + b"\0"  # each code object holds its source's full path
_PACKAGE = "/__init__.py"
_SIZE_AND_TIME = slice(6, 9, 2)  # of a `stat_result`, in whole seconds


def preload(bundle: str, *names: str) -> None:
    """Import these modules ahead of their `import` statements, while no other thread imports any.

    What they needed beyond the bundle is added to it, for the next time.
    """
    if sys.flags.optimize or sys.pycache_prefix or all(name in sys.modules for name in names):
        return
    path = f"{_FOLDER}/__pycache__/{bundle}.bundle.{sys.implementation.cache_tag}.pyc"
    modules = _read(path)
    bundled = {name for name, _, _ in modules}
    others = sys.modules.keys() - bundled
    for name, source, code in modules:
        if name not in sys.modules:
            _run(name, source, code)
    for name in names:
        __import__(name)
    # `sys.modules` is in the order in which imports finished, so each comes after those that it needs.
    needed = [name for name in sys.modules if name not in others and name.startswith("capwrap.")]
    if len(needed) > len(bundled) and not sys.dont_write_bytecode:
        _write(path, needed)


def _stamps(sources: list[str]) -> list[object]:
    """The size and time of each."""
    folder, start = os.open(_FOLDER, os.O_PATH), len(_FOLDER) + 1  # so that its path is walked once
    try:
        return [os.stat(source[start:], dir_fd=folder)[_SIZE_AND_TIME] for source in sources]
    finally:
        os.close(folder)


def _read(path: str) -> "list[tuple[str, str, CodeType]]":
    try:
        with open(path, "rb", buffering=0) as file:
            data = memoryview(file.read())
        if data[: len(_KEY)] != _KEY:
            return []
        names, sources, stamps, size = marshal.loads(data[len(_KEY) :])
        if size >= len(data) or _stamps(sources) != stamps:
            return []
        return list(zip(names, sources, marshal.loads(data[-size:]), strict=True))
    except (OSError, EOFError, ValueError, TypeError):
        return []


def _write(path: str, names: list[str]) -> None:
    draft = f"{path}.{os.urandom(8).hex()}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
            try:
                file.write(_packed(names))
                file.flush()
                os.rename(draft, path)
            except BaseException:
                os.unlink(draft)
                raise
    except (OSError, ImportError, SyntaxError):  # the install is another user's, or is being replaced
        pass


def _packed(names: list[str]) -> bytes:
    sources = [sys.modules[name].__file__ or "" for name in names]
    stamps = _stamps(sources)  # first, so that no edit is missed
    codes = marshal.dumps([SourceFileLoader(*it).get_code(it[0]) for it in zip(names, sources, strict=True)])
    return _KEY + marshal.dumps((names, sources, stamps, len(codes))) + codes


def _run(name: str, source: str, code: "CodeType") -> None:
    above, _, last = name.rpartition(".")
    if above not in sys.modules:
        __import__(above)
    module, loader = type(sys)(name), SourceFileLoader(name, source)
    spec = module.__spec__ = ModuleSpec(name, loader, origin=source)
    # Every `import` of the module looks for the second of these, and a miss is slow.
    spec.has_location, spec._initializing = True, False  # type: ignore[attr-defined]
    module.__file__, module.__loader__, module.__package__ = source, loader, above
    if source.endswith(_PACKAGE):
        module.__path__ = spec.submodule_search_locations = [source.removesuffix(_PACKAGE)]
        module.__package__ = name
    exec(code, module.__dict__)
    sys.modules[name] = module
    setattr(sys.modules[above], last, module)
