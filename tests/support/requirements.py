"""What a test does when the machine lacks something: skip with the reason, or fail in CI."""

import os
import shutil
import sysconfig

import pytest

# The venv under test, then the system's programs. The developer's own PATH is left out, because the
# ordinary user may be unable to enter its folders.
SEARCH_PATH = os.pathsep.join(
    [sysconfig.get_path("scripts"), "/usr/local/bin", "/usr/bin", "/bin", "/usr/sbin", "/sbin"]
)


def unavailable(reason):
    """End the test. CI must have everything, so there a skip would hide a hole."""
    if os.environ.get("CI"):
        pytest.fail(f"missing in CI: {reason}", pytrace=False)
    pytest.skip(reason)


def require(tool):
    """Return the full path of a program on a box's PATH, or end the test."""
    return shutil.which(tool, path=SEARCH_PATH) or unavailable(
        f"{tool} is not installed (ci/test installs it)"
    )
