"""One session from its options to its result, whatever goes wrong on the way."""

import os

from capwrap.authority.errors import REFUSED, CapwrapError
from capwrap.authority.hints import TYPE_CHECKING, Mapping, Sequence
from capwrap.bundles import preload
from capwrap.profile.options import Options, is_ambient
from capwrap.profile.task import Request
from capwrap.sandbox.enforcement import LANDLOCK
from capwrap.sandbox.link import describe
from capwrap.sandbox.sandbox import Sandbox
from capwrap.supervisor.groundwork import first_groundwork
from capwrap.supervisor.owner import Owner
from capwrap.supervisor.prepare import Prepared, current_workspace, prepare, store_of
from capwrap.supervisor.result import Outcome, ResultFile

if TYPE_CHECKING:
    from capwrap.supervisor.ambient import Unconfined
    from capwrap.supervisor.supervisor import Supervisor

# What a launch needs only once its mounts are under way.
LATER_MODULES = (
    "capwrap.supervisor.supervisor",
    "capwrap.supervisor.net_authority",
    "capwrap.brokers.net.broker",
)


def conduct(
    sandbox: Sandbox, options: Options, argv: Sequence[str], environ: Mapping[str, str], owner: Owner
) -> Outcome:
    result = None
    supervisor: Supervisor | Unconfined | None = None
    try:
        request = Request(options, argv, current_workspace(), environ)
        result = ResultFile(options.result, request.workspace) if options.result else None
        store_of(environ).create()  # before the survey, so that it can be hidden
        if is_ambient(options, environ):
            from capwrap.supervisor import ambient

            sandbox.close()
            supervisor = ambient.Unconfined(request, owner)
        else:
            prepared = prepare(request, hindrance=sandbox.hindrance)
            if prepared.enforcement.tier == LANDLOCK:  # the first was forked before any profile was read
                preload("nursery", "capwrap.supervisor.nursery", "capwrap.sandbox.landlocked.sandbox")
                from capwrap.supervisor.nursery import spawn_sandbox

                sandbox.close()
                sandbox = spawn_sandbox(prepared)
            supervisor = _supervisor(sandbox, prepared, owner)
        supervisor.launch()
        outcome = Outcome(supervisor.wait())
    except Exception as error:
        code = error.exit_code if isinstance(error, CapwrapError) else REFUSED
        outcome = Outcome(code, error=describe(error))
        if os.environ.get("CAPWRAP_TRACEBACK"):
            import traceback

            traceback.print_exc()
    outcome = supervisor.finish(outcome) if supervisor else outcome
    sandbox.close()
    try:
        if result:
            result.write(outcome)
    except CapwrapError as error:
        return outcome._replace(exit_code=REFUSED, error=str(error))
    return outcome


def _supervisor(sandbox: Sandbox, prepared: Prepared, owner: Owner) -> "Supervisor":
    ground = first_groundwork(sandbox, prepared, owner)
    preload("supervisor", *LATER_MODULES)
    if prepared.task.tier == LANDLOCK:
        preload("landlocked", "capwrap.supervisor.landlocked", "capwrap.kernel.gaps")
    from capwrap.supervisor.supervisor import Supervisor

    return Supervisor(ground)
