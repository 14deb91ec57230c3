"""The workflow's graph: the states of several profiles, merged by name."""

from capwrap.authority.errors import CapwrapError, unknown
from capwrap.authority.hints import Mapping, Sequence
from capwrap.profile.schema import Profile, State

ONLY_STATE = "default"


def merged(profiles: Sequence[Profile]) -> dict[str, State]:
    states: dict[str, State] = {}
    for profile in profiles:
        for name, state in profile.states.items():
            known = states.get(name, State((), (), ""))
            edges = tuple(dict.fromkeys(known.next + state.next))
            states[name] = State(known.entries + state.entries, edges, state.origin)
    for profile in profiles:
        for state in profile.states.values():
            for name in state.next:
                _check(name, states, f"{state.origin}.next")
        if profile.start:
            _check(profile.start, states, f"{profile.name}: start")
    return states or {ONLY_STATE: State((), (), "")}


def first(states: Mapping[str, State], choices: Sequence[tuple[str | None, str]]) -> str:
    """The first of `choices` that is set. Each comes with its origin."""
    for name, origin in choices:
        if name:
            _check(name, states, origin)
            return name
    if len(states) > 1:
        file = next(iter(states.values())).origin.rpartition(": ")[0]
        raise CapwrapError(
            f'{file}: start: no state is chosen to start in. Set "start", or pass --state '
            f"with one of: {', '.join(states)}"
        )
    return next(iter(states))


def reachable(states: Mapping[str, State], start: str) -> list[str]:
    names = [start]
    for name in names:
        names += [following for following in states[name].next if following not in names]
    return names


def _check(name: str, states: Mapping[str, State], origin: str) -> None:
    if name not in states:
        raise CapwrapError(f"{origin}: {unknown('state', name, states)}")
