"""`connect` and `invoke` entries, as the resources and argument rules that they stand for."""

import stat
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

from capwrap.authority import hosts
from capwrap.authority.errors import CapwrapError, unknown
from capwrap.authority.resources import CREDENTIAL
from capwrap.authority.workflow import Forbid, Need
from capwrap.profile import paths, templates
from capwrap.profile.grants import MissingPath, bounded
from capwrap.profile.schema import LITERAL, Entry
from capwrap.profile.service_schema import API
from capwrap.profile.survey import Survey

_Value = TypeVar("_Value")


class Reach:
    def __init__(
        self, survey: Survey, parameters: templates.Parameters, credentials: Collection[str]
    ) -> None:
        self._survey, self._parameters, self._credentials = survey, parameters, credentials
        self.sockets: set[str] = set()  # the host's Unix sockets that some state may reach

    def needs(self, entry: Entry) -> list[Need]:
        resources = list(self._sockets(entry)) if _is_socket(entry) else self._resources(entry)
        arguments = self._arguments(entry)
        return [bounded(Need(entry.action, each, entry.origin), entry, arguments) for each in resources]

    def forbids(self, entry: Entry) -> list[Forbid]:
        if _is_socket(entry):
            spellings = paths.spellings(entry, self._parameters, self._survey)
            resources = [self._survey.find(spelling.path).path for spelling in spellings]
        else:
            resources = self._resources(entry, forbidden=True)
        arguments = self._arguments(entry)
        if arguments == ():  # filled from an empty list
            return []
        return [Forbid(entry.action, each, entry.origin, arguments=arguments or ()) for each in resources]

    def _resources(self, entry: Entry, forbidden: bool = False) -> list[str]:
        if entry.resource == API:
            raise CapwrapError(f"{entry.origin}: {API} needs an [api] table in the same file")
        texts = self._filled(entry, entry.resource, _not_wild)
        if entry.action == "connect":
            return [_checked(entry, hosts.normalise, text) for text in texts]
        for text in texts:
            if not text.startswith(CREDENTIAL):
                raise CapwrapError(f'{entry.origin}: "{text}" is not credential:NAME')
            if (name := text.removeprefix(CREDENTIAL)) not in self._credentials:
                problem = f"{entry.origin}: {unknown('credential', name, self._credentials)}"
                if not forbidden:
                    raise CapwrapError(f"{problem}. Declare it under [credentials.{name}]")
                if not entry.optional:  # a misspelt forbid would fail open
                    raise MissingPath(f"{problem}. If it is only sometimes declared: optional = true")
        return texts

    def _sockets(self, entry: Entry) -> Iterator[str]:
        for spelling in paths.spellings(entry, self._parameters, self._survey):
            found = self._survey.find(spelling.path)
            if problem := paths.strays(entry, spelling, found, self._survey):
                raise CapwrapError(f"{entry.origin}: {problem}")
            if stat.S_ISSOCK(found.mode):
                self._survey.links.update(found.links)
                self.sockets.add(found.path)
                yield found.path
            elif found.mode:
                raise CapwrapError(f"{entry.origin}: {spelling.text} is not a Unix socket")
            elif not entry.optional:
                raise MissingPath(f'{entry.origin}: the socket "{spelling.text}" does not exist')

    def _arguments(self, entry: Entry) -> Any:
        if entry.arguments is None:
            return None
        if _is_socket(entry) or isinstance(entry.arguments, dict):
            raise CapwrapError(f'{entry.origin}.arguments: expected rules such as "GET /docs/**", on a host')
        from capwrap.authority import http_rules

        rules = [rule for template in entry.arguments for rule in self._filled(entry, template, _one_word)]
        for rule in rules:
            _checked(entry, http_rules.check, rule)
        return tuple(dict.fromkeys(rules))

    def _filled(self, entry: Entry, template: str, quote: Callable[[str], str]) -> list[str]:
        if entry.author in LITERAL:
            return [template]
        return _checked(entry, lambda text: templates.fill(text, self._parameters, quote), template)


def _is_socket(entry: Entry) -> bool:
    return entry.action == "connect" and entry.resource.startswith(("/", "./", "../", "~/"))


def _not_wild(value: str) -> str:
    if "*" in value:
        raise ValueError(f'the value "{value}" cannot be a pattern')
    return value


def _one_word(value: str) -> str:
    if len(value.split()) != 1 or value != value.strip():
        raise ValueError(f'the value "{value}" must be one word')
    return _not_wild(value)


def _checked(entry: Entry, read: Callable[[str], _Value], text: str) -> _Value:
    try:
        return read(text)
    except ValueError as error:
        raise CapwrapError(f"{entry.origin}: {error}") from None
