"""`capwrap log` and `capwrap verify`."""

import json
import os

import click

from capwrap.audit import narration, reading
from capwrap.audit.family import Family, is_worker_of
from capwrap.cli.shared import complete_path, examples, remark, show
from capwrap.supervisor.prepare import store_of


@click.command(epilog=examples("capwrap log", "capwrap log nightly --json | jq .kind"))
@click.argument("session", required=False, metavar="[SESSION|FILE]", shell_complete=complete_path)
@click.option("--json", "as_json", is_flag=True, help="Print the records as JSON Lines.")
def log(session: str | None, as_json: bool) -> None:
    """Show a session's ledger; with no argument, the latest. A sub-agent's id shows its own part."""
    path = store_of(os.environ).find(session)
    family = Family(session if session and is_worker_of(path, session) else None)
    for line, record in reading.read(path):
        family.note(record)
        if not family.is_wanted(record):
            continue
        if not as_json:
            show(narration.line(family.with_chain(record)))
        elif line[:-1].isascii() and line[:-1].decode().isprintable():
            click.echo(line, nl=False)
        else:  # capwrap did not write this one
            click.echo(json.dumps(record))


@click.command(
    epilog=examples(
        "capwrap verify nightly", 'capwrap verify run.jsonl --head "$(jq -r .ledger_head result.json)"'
    )
)
@click.argument("session", metavar="SESSION|FILE", shell_complete=complete_path)
@click.option("--head", metavar="HASH", help="The head that was kept when the session ended.")
def verify(session: str, head: str | None) -> int:
    """Check a ledger's chain. Exits 1 for an edited, dropped or reordered record, or a missing end.

    A chain that was rewritten from some record to its end shows only against a kept head.
    """
    try:
        verified = reading.verify(store_of(os.environ).find(session), head)
    except reading.BrokenLedger as error:
        remark(str(error))
        return 1
    show(f"ok: {verified.records} records, head {verified.head}")
    return 0


COMMANDS = (log, verify)
