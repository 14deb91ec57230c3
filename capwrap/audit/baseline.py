"""Where a report is worse than an earlier one."""

from collections.abc import Iterator
from typing import Any

from capwrap.authority.resources import ALLOWED_BY, within

Report = dict[str, Any]

_COUNTERS = (
    ("over_trust", "never_used", "grants never used"),
    ("under_trust", "denials", "denials"),
    ("under_trust", "rate", "the false-positive rate"),
    ("opur", "attempted_rate", "OPUR, attempted"),
    ("opur", "executed_rate", "OPUR, executed"),
)
# Time is noisy, so it counts only past all three of these.
_FEWEST_DECISIONS, _SLOWER_BY_FACTOR, _SLOWER_BY_US = 20, 2, 200


def regressions(report: Report, baseline: Report) -> Iterator[str]:
    if report["altered"]:
        yield "a ledger fails verification"
    if baseline["files"]["observed"] and not report["files"]["observed"]:
        yield "file use was observed in the baseline, and not here. Run with --watch"
    known = {guard for each in baseline["sessions"] for guard in each["unenforced_guards"]}
    for guard in sorted(
        {guard for each in report["sessions"] for guard in each["unenforced_guards"]} - known
    ):
        yield f"newly not enforced: {guard}"
    for grant in report["over_trust"]["held"]:
        if not any(_covers(earlier, grant) for earlier in baseline["over_trust"]["held"]):
            yield f"a new grant: {grant}"
    for section, key, title in _COUNTERS:
        if (now := report[section][key] or 0) > (before := baseline[section][key] or 0):
            yield f"{title} rose from {before} to {now}"
    now, before = report["overhead"], baseline["overhead"]
    if min(now["decisions"], before["decisions"]) >= _FEWEST_DECISIONS and before["median_us"] is not None:
        limit = max(before["median_us"] * _SLOWER_BY_FACTOR, before["median_us"] + _SLOWER_BY_US)
        if (now["median_us"] or 0) > limit:
            yield f"the overhead of a decision rose from {before['median_us']} to {now['median_us']} µs"


def _covers(earlier: str, grant: str) -> bool:
    (given, tree), (action, name) = earlier.split(" ", 1), grant.split(" ", 1)
    is_in_workspace = name[0] not in "/~" and ":" not in name and action not in ("connect", "invoke")
    return given in ALLOWED_BY[action] and (within(name, tree) or (tree == "." and is_in_workspace))
