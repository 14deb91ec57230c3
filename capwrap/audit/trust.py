"""Over- and under-trust for each version of each profile that someone wrote, across ledgers."""

from collections.abc import Sequence
from typing import Any

from capwrap.audit import over_trust, under_trust
from capwrap.audit.history import History, Worker
from capwrap.audit.over_trust import Grant
from capwrap.audit.report import oldest_first, rate

Row = dict[str, Any]


def by_profile(histories: Sequence[History]) -> list[Row]:
    histories = oldest_first(histories)
    denials = under_trust.denials(histories)
    under: dict[str, list[tuple[str, Worker, list[Grant]]]] = {}  # by the hash of the profile's text
    for history in histories:
        for worker, grants in over_trust.grants(history).items():
            for profile in over_trust.authored_profiles(worker):
                own = [grant for grant in grants.values() if grant.author == profile["name"]]
                under.setdefault(profile["hash"], []).append((profile["name"], worker, own))
    return [_row(digest, sessions, denials) for digest, sessions in under.items()]


def _row(
    digest: str, sessions: list[tuple[str, Worker, list[Grant]]], denials: dict[Worker, list[Row]]
) -> Row:
    """A grant is unused only if no session used it. A denial counts against every profile in force."""
    grants = over_trust.merged(
        (each.origin.removeprefix(name), each) for name, _, own in sessions for each in own
    )
    refused = [row for _, worker, _ in sessions for row in denials[worker]]
    undone = [row for row in refused if row["reversed"]]
    return {
        "profile": sessions[-1][0],
        "hash": digest,
        "sessions": len(sessions),
        "watched": sum(worker.is_watched for _, worker, _ in sessions),
        "over_trust": over_trust.tally(grants),
        "under_trust": {
            "denials": len(refused),
            "reversed": len(undone),
            "rate": rate(len(undone), len(refused)),
            "reversals": undone,
        },
    }
