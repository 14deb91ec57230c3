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

_GUARD = "a guard does not hold inside a writable folder"
_FORBID = "a forbid inside a writable folder refuses the launch"
_FIXED = "a process's files cannot change"
_MOUNTS = "it is about the mounts and namespaces themselves"

# The tests that cannot apply at the landlock tier, by the start of their ids. tests/containment has their
# counterparts, and docs/tiers.md lists each difference.
NOT_AT_LANDLOCK = {
    "brokers/exec/test_rules.py::test_a_session_with_no_exec_rule": "there is always a listener",
    "brokers/exec/test_rules.py::test_explain_names_the_broker": _MOUNTS,
    "containment/test_choice.py": "these start from a host that has both tiers",
    "everyday/test_git.py::test_commit_all_with_a_tracked_env_file": _GUARD,
    "everyday/test_git.py::test_setting_an_upstream": _GUARD,
    "lifecycle/": _FIXED,
    "network/test_clients.py::test_git_over_ssh": "ssh takes its home from the host's /etc/passwd",
    "network/test_secrets.py::test_a_readable_file_that_holds": _FORBID,
    "network/test_secrets.py::test_a_source_command_runs_outside": _GUARD,
    "network/test_secrets.py::test_a_source_file_is_hidden": _FORBID,
    "sandbox/": _MOUNTS,
    "supervisor/test_aftermath.py::test_a_hook_written": "the hook itself is reported too",
    "supervisor/test_closed_on_failure.py::test_a_kernel_without": _MOUNTS,
    "supervisor/test_closed_on_failure.py::test_a_layer_that_fails": _MOUNTS,
    "supervisor/test_ending.py::test_sigkill": _FORBID,
    "supervisor/test_own_law.py::test_the_file_of_trusted": _GUARD,
    "supervisor/test_transition.py": _FIXED,
}


def said(stderr):
    """What capwrap said, less the one line that the landlock tier owes for guards in a writable folder."""
    lines = stderr.splitlines(keepends=True)
    owed = [line for line in lines if line.startswith("capwrap: not enforced: the guards on ")][:IS_LANDLOCK]
    return "".join(line for line in lines if line not in owed)


def needs_namespaces(reason):
    """The same as an entry above, for one test or parameter."""
    return pytest.mark.skipif(IS_LANDLOCK, reason=f"landlock tier: {reason}")
