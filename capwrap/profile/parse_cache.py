"""Built-in profiles, parsed once and kept as JSON, since importing tomllib would slow every launch."""

import os

from capwrap.authority import quick_json
from capwrap.profile.documents import Table, parse_toml, peek


def parse_cached(data: bytes, digest: str, shown: str, cache: str) -> Table:
    """`digest` is the hash of `data`, and `cache` is a folder that no session can reach."""
    path = f"{cache}/profile-{digest[-32:]}.json"
    try:
        if isinstance(kept := quick_json.loads(peek(path)), dict):
            return Table(kept, shown)
    except ValueError:
        pass
    table = parse_toml(data, shown)
    try:  # The folder is left for a launch to make, so that `explain` and `check` create no state.
        with open(draft := f"{path}.{os.getpid()}", "w") as output:
            output.write(quick_json.dumps(table.data))
        os.rename(draft, path)
    except OSError:
        pass
    return table
