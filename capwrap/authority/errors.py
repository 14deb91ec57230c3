"""The one error that users see, and the exit statuses that capwrap keeps for itself."""

from capwrap.authority.hints import Iterable

TTL_EXPIRED = 124
REFUSED = 125
NOT_PERMITTED = 126
NOT_FOUND = 127


class CapwrapError(Exception):
    """capwrap refused or failed. The command never started, or was ended."""

    exit_code = REFUSED


class NotPermitted(CapwrapError):
    """The command was found, and may not be run."""

    exit_code = NOT_PERMITTED


class NotFound(CapwrapError):
    """There is no such command."""

    exit_code = NOT_FOUND


def unknown(what: str, word: str, choices: Iterable[str]) -> str:
    """Say that `word` is not among `choices`, and offer the nearest."""
    from difflib import get_close_matches

    names = sorted(choices)
    if near := get_close_matches(word, names, n=1):
        return f'unknown {what} "{word}" (did you mean "{near[0]}"?)'
    return f'unknown {what} "{word}"' + (f" (expected one of: {', '.join(names)})" if names else "")


def error_for(exit_code: int, message: str) -> CapwrapError:
    """An error that has come over a socket."""
    return {NOT_PERMITTED: NotPermitted, NOT_FOUND: NotFound}.get(exit_code, CapwrapError)(message)
