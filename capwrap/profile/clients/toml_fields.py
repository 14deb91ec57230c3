"""Typed reading of a client's TOML settings."""

from collections.abc import Mapping
from typing import Any, TypeVar

from capwrap.profile.clients.records import ClientError

T = TypeVar("T")
_KINDS: dict[type, str] = {str: "a string", bool: "true or false", list: "a list", dict: "a table"}


def field(table: Mapping[str, Any], key: str, kind: type[T], where: object) -> T:
    """Return `table[key]`, or the empty value of its kind."""
    value = table.get(key, kind())
    if not isinstance(value, kind):
        raise ClientError(f'{where}: "{key}" must be {_KINDS[kind]}')
    return value


def list_of(table: Mapping[str, Any], key: str, kind: type[T], where: object) -> list[T]:
    values = field(table, key, list, where)
    if not all(isinstance(value, kind) for value in values):
        raise ClientError(f'{where}: each item of "{key}" must be {_KINDS[kind]}')
    return values
