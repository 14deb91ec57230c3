"""From the text of an entry to the host paths that it stands for.

What the operator wrote may be a glob, and may lead anywhere. What a parameter filled in, what a glob matched
and where a symlink in the workspace points are not the operator's words, so each stays inside a fence.
"""

import os

from capwrap.authority import globs
from capwrap.authority.errors import CapwrapError
from capwrap.authority.hints import NamedTuple
from capwrap.authority.resources import LONGEST_PATH, check_length, within
from capwrap.profile import matching, templates
from capwrap.profile.documents import as_path
from capwrap.profile.schema import DISCOVERED, FLAG, LITERAL, Entry
from capwrap.profile.survey import Found, Survey

_SPECIAL = frozenset("{}*?[")


class Spelling(NamedTuple):
    """One entry, with one value for each of its parameters."""

    text: str
    path: str  # the text, read literally and made absolute
    pattern: str | None  # the same as an absolute glob, if the operator's own words make it one
    fence: str | None  # the folder that a parameter's value may not lead out of


def spellings(entry: Entry, parameters: templates.Parameters, survey: Survey) -> list[Spelling]:
    is_plain = (text := entry.resource)[:1] == "/" and text.isascii() and _SPECIAL.isdisjoint(text)
    if is_plain and len(text) <= LONGEST_PATH:  # as most are
        return [Spelling(text, text, None, None)]
    parts, texts, patterns = [entry.resource], [entry.resource], [entry.resource]
    if entry.author not in LITERAL:
        parts = templates.split(entry.resource)
        try:
            texts = templates.fill(entry.resource, parameters)
            patterns = templates.fill(entry.resource, parameters, globs.escape)
        except ValueError as error:
            raise CapwrapError(f"{entry.origin}: {error}") from None
    for text in (*texts, parts[0]):
        check_length(f"{entry.origin}: the path", text)
    in_home = parts == ["~"] or parts[0].startswith("~/")
    is_glob = entry.author != DISCOVERED and globs.is_pattern("".join(parts[::2]))
    fence = _fence(parts[0], survey) if parts[1:] else None

    def absolute(text: str, base: str) -> str:
        text = as_path(text)
        return survey.as_stored(base + text[1:] if in_home else os.path.join(base, text))

    base = survey.home if in_home else survey.workspace
    return [
        Spelling(
            text, absolute(text, base), absolute(pattern, globs.escape(base)) if is_glob else None, fence
        )
        for text, pattern in zip(texts, patterns, strict=True)
    ]


def _fence(prefix: str, survey: Survey) -> str:
    folder, _ = matching.fixed_part(prefix[: prefix.rfind("/") + 1])
    found = survey.find(survey.as_stored(survey.absolute(as_path(folder))))
    return survey.workspace if leaves_workspace(found, survey) else found.path


def leaves_workspace(found: Found, survey: Survey) -> bool:
    """Whether a symlink that an earlier session could have made leads this name out of the workspace."""
    return survey.is_agents_work(found) and not within(found.path, survey.workspace)


def strays(entry: Entry, spelling: Spelling, found: Found, survey: Survey) -> str:
    """How a name leads where the operator did not say; empty if it does not."""
    if spelling.fence and not within(found.path, spelling.fence):
        fence = "the workspace" if spelling.fence == survey.workspace else spelling.fence
        return f'"{spelling.text}" comes from a parameter and leads out of {fence}, to {found.path}'
    if entry.author != FLAG and leaves_workspace(found, survey):
        return (
            f'a symlink leads "{spelling.text}" out of the workspace, to {found.path}. '
            "If that is meant, name the target itself"
        )
    return ""


def resolved_pattern(pattern: str, survey: Survey) -> tuple[str, str]:
    """The real folder that a glob starts from, and the glob as it reads from there."""
    folder, rest = matching.fixed_part(pattern)
    real = survey.find(folder).path
    return real, f"{globs.escape(real).rstrip('/')}/{rest}"


def matched(pattern: str, survey: Survey) -> list[Found]:
    return [survey.find(path) for path in matching.matches(pattern, survey)]
