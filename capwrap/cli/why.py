"""`capwrap why`."""

import os
import time
from collections.abc import Iterator

import click

from capwrap.authority.advice import advice, flag_for
from capwrap.authority.host import Host
from capwrap.authority.mediator import Verdict
from capwrap.authority.records import ACTIONS
from capwrap.authority.resources import is_path, lineage, nearest, within
from capwrap.brokers.mcp import paths
from capwrap.cli.shared import complete_path, examples, json_option, request, run_options, show, show_json
from capwrap.profile import naming
from capwrap.profile.options import Options
from capwrap.supervisor.net_authority import deciding_act
from capwrap.supervisor.prepare import prepare


@click.command(
    short_help="Say whether an act would be allowed, and why.",
    epilog=examples(
        "capwrap why read ~/.ssh/id_ed25519",
        'capwrap why -p repair.toml --state edit execute "git diff HEAD"',
    ),
)
@run_options
@json_option
@click.argument("action", type=click.Choice(ACTIONS), metavar="ACTION")
@click.argument("resource", shell_complete=complete_path)
def why(options: Options, as_json: bool, action: str, resource: str) -> int:
    """Say whether an act would be allowed, by which rule, and what to add if not.

    ACTION is read, write, execute, connect or invoke. Exits 0 for a grant and 1 for a denial.
    """
    prepared = prepare(request(options))
    mediator, host, now = prepared.first, prepared.task.host, time.time()
    named = naming.resource_named(action, resource, host, prepared.task.env)
    action, deciding = deciding_act(
        mediator, prepared.task.services.credentials, now, action, named.resource, named.arguments
    )
    named = named._replace(resource=deciding)
    requested = mediator.candidate(action, named.resource, named.arguments)
    verdict = mediator.judge(requested, now, real=paths.real)
    if as_json:
        show_json(mediator.decision(requested, verdict, now).to_dict())
    else:
        show(f"{'grant' if verdict.granted else 'deny'} {action} {named.resource}: {verdict.reason}")
        for line in () if verdict.granted else _advice(action, named.resource, verdict, host):
            show(line)
    return 0 if verdict.granted else 1


def _advice(action: str, resource: str, verdict: Verdict, host: Host) -> Iterator[str]:
    if not verdict.grantable:
        yield "A forbid beats every grant, so no flag allows it."
        return
    if action == "execute" and "/" not in resource and ":" not in resource:
        yield f"There is no program called {resource} on PATH."
        return
    if not advice(action, resource, verdict, host.workspace):
        return
    # A flag names what exists, so a new file takes a grant of its folder.
    target = next((path for path in lineage(resource) if os.path.exists(path)), resource)
    if is_path(target) and (
        within(host.home, target) or (nearest(target, ("/proc", "/dev")) and not within(target, "/dev/shm"))
    ):
        yield f"No flag grants {target} as a whole." + (
            " Make the path first, then name it." * (target != resource)
        )
    else:
        yield f"To allow: {flag_for(action, target, host.workspace)}"
    if within(resource, host.home) and not within(resource, host.workspace):
        yield "This is about your real home. Inside, the same path leads into the session's private home."
