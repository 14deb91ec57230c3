"""Between the words that a person uses for a resource and the resource itself, in both directions."""

import os
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

from capwrap.authority import exec_rules, hosts, http_rules, resources
from capwrap.authority.errors import CapwrapError
from capwrap.authority.host import Host
from capwrap.authority.records import load_json
from capwrap.authority.resources import FILE_ACTIONS, LONGEST_ACT, check_length, nearest
from capwrap.profile import programs
from capwrap.profile.survey import Survey

_PLACES = {
    "/tmp": resources.PRIVATE_TMP,
    "/dev/shm": resources.PRIVATE_SHM,
    "/dev": resources.PRIVATE_DEV,
    "/proc": resources.PRIVATE_PROC,
}


class Named(NamedTuple):
    resource: str
    arguments: Any = None


def resource_named(action: str, text: str, host: Host, env: Mapping[str, str]) -> Named:
    if not text.strip():
        raise CapwrapError("the resource is empty")
    check_length("the working folder", host.workspace)
    if action in ("read", "write"):
        check_length("the path", text)
    check_length("the command" if action == "execute" else "the resource", text, LONGEST_ACT)
    if action == "connect" and text.startswith(("/", "./", "../", "~/")):
        survey = Survey(host.workspace, host.home)
        check_length("the path", text)
        return Named(_real(survey.absolute(text), survey))
    if action not in FILE_ACTIONS:
        return _service(action, text)
    if text in resources.PRIVATE or text.startswith("fd:"):
        return Named(text)
    survey = Survey(host.workspace, host.home)
    if action != "execute" or survey.find(survey.absolute(text)).is_folder:
        return Named(_place(survey.absolute(text), survey, host))
    name, *arguments = [text] if survey.exists(survey.absolute(text)) else _words(text)
    check_length("the program's path", name)
    located = "/" not in name and programs.locate(name, env["PATH"], survey)
    path = located or survey.absolute(name)
    if not (located or "/" in name or survey.exists(path)):
        return Named(name, tuple(arguments))  # no capability covers a name that leads to no program
    resource = _place(path, survey, host)
    return Named(resource, exec_rules.words_of(resource, [name, *arguments]))


def _service(action: str, text: str) -> Named:
    """A host or a credential, and after it perhaps a request, as in `credential:github POST /graphql`."""
    resource, *request = text.split()
    if resource.startswith(resources.TOOL):
        return Named(resource, _call_arguments(text.strip()[len(resource) :]))
    try:
        words = (
            (" ".join([http_rules.describe(*request[:2]), *request[2:]]),) if len(request) in (2, 4) else None
        )
        if request and not words:
            raise ValueError(f'"{" ".join(request)}" is not a request; write it like "GET /path"')
        return Named(hosts.normalise(resource) if action == "connect" else resource, words)
    except ValueError as error:
        raise CapwrapError(str(error)) from None


def _call_arguments(text: str) -> dict[str, Any] | None:
    try:
        if (arguments := load_json(text) if text else None) is None or isinstance(arguments, dict):
            return arguments
    except ValueError:
        pass
    raise CapwrapError('after a tool come its arguments as one JSON object, such as {"amount": 5}')


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text) or [text]
    except ValueError as error:
        raise CapwrapError(f'"{text}" is not a command: {str(error).lower()}') from None


def _real(path: str, survey: Survey) -> str:
    if resources.is_overlong(real := survey.find(path).path):
        raise CapwrapError(f"the path leads to one that is longer than {resources.LONGEST_PATH:,} bytes")
    return real


def _place(path: str, survey: Survey, host: Host) -> str:
    """A name means the host's object where there is one, and otherwise what the session has in its place."""
    plain = os.path.normpath(path)
    if plain in host.files:
        return resources.PRIVATE_GIT if "git" in plain else resources.PRIVATE_ETC
    real = plain if nearest(plain, _PLACES) in ("/dev", "/proc") else _real(path, survey)
    if not (place := nearest(real, _PLACES)) or nearest(real, host.folders):
        return real
    first = f"{place}/{real[len(place) + 1 :].partition('/')[0]}"
    if real == place or place == "/proc" or not os.path.lexists(first):
        return _PLACES[place]
    return _PLACES[place] if first[len("/dev/") :] in resources.DEVICE_NAMES else real
