"""The profiles of a sub-agent. An agent chose them, and may have written them.

They only say what is asked for. So they are read with the parent's own rights, and may hold nothing that
would have the supervisor read or run something on the host.
"""

from collections.abc import Sequence

from capwrap.authority.errors import CapwrapError
from capwrap.profile import loader
from capwrap.profile.documents import read_plain_file
from capwrap.profile.request import Parent
from capwrap.profile.schema import BUILT_IN, Profile
from capwrap.profile.survey import Survey


def load(names: Sequence[str], survey: Survey, parent: Parent, cache: str) -> list[Profile]:
    def read(path: str, shown: str) -> bytes:
        if not parent.reads(real := survey.find(path).path):
            raise CapwrapError(
                f"{shown}: a sub-agent's profile must be a host file that this session may read"
            )
        return read_plain_file(real, shown)

    chosen = loader.load(names, survey.workspace, survey.home, cache, read)
    in_force = {profile.hash for profile in parent.task.profiles}
    for profile in loader.flatten(chosen):
        if profile.hash not in in_force and (key := _operators_key(profile)):
            whose = (
                "this session does not run under that profile"
                if profile.author == BUILT_IN
                else "only the operator may set it"
            )
            raise CapwrapError(f"{profile.name}: {key}: not for a sub-agent, since {whose}")
    return chosen


def adopted(profiles: Sequence[Profile], parent: Parent) -> list[Profile]:
    """A profile that the parent runs under keeps the hosts and clients that were found for it at launch.

    Looking again would read settings, and run a client, in a folder of the agent's choosing.
    """
    in_force = {profile.hash: profile for profile in parent.task.profiles}
    return [in_force.get(profile.hash, profile) for profile in profiles]


def _operators_key(profile: Profile) -> str | None:
    tables = {
        "credentials": profile.credentials,
        "hosts": profile.hosts,
        "api": profile.api,
        "clients": profile.clients,
        "home": profile.home,
        "mcp": profile.servers,
        "workers": profile.workers,
        "labels": profile.labels,
        "expand": profile.expand,
    }
    return next((key for key in tables if tables[key]), None)
