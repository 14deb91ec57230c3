"""Which calls of git are part of another.

Git starts git: `commit` runs `maintenance`, and `push` runs `receive-pack`. It also starts whatever its
settings name, and those the agent can choose. So a granted call's helpers are listed by subcommand, and
`git status` cannot be made to push.
"""

from collections.abc import Sequence

_WITH_VALUE = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--super-prefix", "--config-env")
_INSPECTING = """
    status diff diff-files diff-index diff-tree log show shortlog blame grep describe name-rev merge-base
    rev-parse rev-list ls-files ls-tree cat-file for-each-ref show-ref check-ignore check-attr column var
"""
_UPKEEP = """
    maintenance gc pack-refs reflog repack prune prune-packed pack-objects worktree rerere commit-graph
    multi-pack-index update-server-info
"""
_EDITING = """
    add add--interactive am apply bisect bisect--helper branch checkout checkout--worker checkout-index clean
    commit config merge merge-octopus merge-index merge-one-file merge-file unpack-file notes read-tree rebase
    reset stash submodule submodule--helper symbolic-ref update-index update-ref write-tree hash-object
    interpret-trailers sh-i18n--envsubst
"""
_TRANSPORT = """
    remote-http remote-https index-pack unpack-objects credential credential-cache credential-cache--daemon
    credential-store
"""
_FETCHING = "fetch fetch-pack upload-pack http-fetch"
_BEYOND_EDITING = {
    "push": f"{_TRANSPORT} push send-pack receive-pack http-push",
    **dict.fromkeys(("fetch", "pull", "clone", "ls-remote", "remote"), f"{_TRANSPORT} {_FETCHING}"),
    "submodule": f"{_TRANSPORT} {_FETCHING} clone",
}


def subcommand(words: Sequence[str]) -> str:
    at = 0
    while at < len(words) and words[at].startswith("-"):
        at += 2 if words[at] in _WITH_VALUE else 1
    return words[at] if at < len(words) else ""


def is_part_of(call: Sequence[str], helper: Sequence[str] | None) -> bool:
    """Whether `git CALL` has a use for `git HELPER`. None stands for a helper that is not git: the shell."""
    name, allowed = subcommand(call), ["", *_INSPECTING.split()]
    if name in allowed or name == "config":
        return helper is not None and subcommand(helper) in allowed
    allowed += f"{_UPKEEP} {_EDITING} {_BEYOND_EDITING.get(name, '')}".split()
    return helper is None or subcommand(helper) in (name, *allowed)
