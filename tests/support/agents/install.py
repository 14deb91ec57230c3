"""The pinned copies of the agent CLIs: the only ones that tests may run."""

import functools
import os
import subprocess
from pathlib import Path

from tests.support.requirements import require, unavailable

_SCRIPT = Path(__file__).parents[3] / "ci" / "agents" / "install.sh"


@functools.cache
def installed_commands() -> Path:
    """Return the folder holding `claude`, `codex` and `gemini`, installing them on first use."""
    if shared := os.environ.get("CAPWRAP_TEST_COMMANDS"):  # by ci/container, where nothing can be installed
        return Path(shared)
    require("npm")
    done = subprocess.run([_SCRIPT], capture_output=True, text=True)
    if done.returncode != 0:
        unavailable(f"the agent CLIs could not be installed:\n{done.stderr}")
    return Path(done.stdout.strip())
