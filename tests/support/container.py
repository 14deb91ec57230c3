"""What ci/container tells the tests that it runs."""

import os

# root, user or no-seccomp; empty outside such a container.
KIND = os.environ.get("CAPWRAP_TEST_CONTAINER", "")

# A container is one user's, and the other has a container of their own.
IDENTITIES = {"": ["root", "user"], "root": ["root"]}.get(KIND, ["user"])
