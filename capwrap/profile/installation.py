"""The files that make up capwrap itself. An agent that could write one would run outside, next time."""

import os
import sys

from capwrap.profile.loader import built_in_folder


def own_paths() -> list[str]:
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    paths = [package, built_in_folder(), os.path.dirname(os.__file__), sys.executable]
    if sys.prefix != sys.base_prefix:
        paths += [f"{sys.prefix}/{name}" for name in ("bin", "lib", "lib64", "pyvenv.cfg")]
    # A .pth file in any of these runs at every start.
    paths += [path for path in sys.path if path.endswith(("/site-packages", "/dist-packages"))]
    script = getattr(sys.modules["__main__"], "__file__", None)
    return [path for path in (*paths, script and os.path.abspath(script)) if path]
