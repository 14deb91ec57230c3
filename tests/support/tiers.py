"""The tier at which the end-to-end tests run.

    CAPWRAP_TEST_TIER=landlock pytest tests/everyday
    CAPWRAP_TEST_TIER=landlock:4 pytest tests/everyday     # with Landlock capped at ABI 4

Unset, it is `namespaces`: a test must not pass because `auto` fell back.
"""

import os

import pytest

TIER, _, ABI = (os.environ.get("CAPWRAP_TEST_TIER") or "namespaces").partition(":")
IS_LANDLOCK = TIER == "landlock"

# What every box gives to capwrap.
VARIABLES = {"CAPWRAP_ISOLATION": TIER, **({"CAPWRAP_LANDLOCK_ABI": ABI} if ABI else {})}


def said(stderr):
    """What capwrap said, less the one line that the landlock tier owes for guards in a writable folder."""
    lines = stderr.splitlines(keepends=True)
    owed = [line for line in lines if line.startswith("capwrap: not enforced: the guards on ")][:IS_LANDLOCK]
    return "".join(line for line in lines if line not in owed)


def needs_namespaces(reason):
    """Mark a test that cannot apply at the landlock tier. docs/tiers.md must list the same difference."""
    return pytest.mark.skipif(IS_LANDLOCK, reason=f"landlock tier: {reason}")
