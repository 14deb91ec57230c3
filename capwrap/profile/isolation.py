"""The tier that the operator asks for, by flag, by profile or by variable."""

from capwrap.authority.errors import CapwrapError, unknown
from capwrap.profile.options import ISOLATION
from capwrap.profile.request import Task

AUTO = "auto"
VARIABLE = "CAPWRAP_ISOLATION"


def demanded(task: Task) -> str:
    """A profile's demand binds like a forbid. The variable counts only where nothing is demanded."""
    request = task.request
    demands = {request.options.isolation: "--isolation"} | {
        profile.isolation: profile.name
        for each in (task, *task.companions.values())
        for profile in each.profiles
    }
    if request.parent:
        demands[request.parent.task.tier] = "the session above"
    demands.pop(AUTO, None)
    if len(demands) > 1:
        (one, its), (other, others) = demands.items()
        raise CapwrapError(f"{its} demands the {one} tier, and {others} the {other} tier")
    if (default := request.environ.get(VARIABLE) or AUTO) not in ISOLATION:
        raise CapwrapError(f"{VARIABLE}: {unknown('tier', default, ISOLATION)}")
    return next(iter(demands), default)
