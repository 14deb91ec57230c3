"""Path patterns: `*`, `?` and `[...]` within a name, and `**` for any number of folders.

Unlike a shell's, `*` also matches a name that starts with a dot: a forbid must not miss those.
"""

from capwrap.authority.hints import Sequence


def is_pattern(text: str) -> bool:
    return "*" in text or "?" in text or "[" in text


def escape(text: str) -> str:
    """A pattern that matches `text` and nothing else."""
    return text.replace("[", "[[]").replace("*", "[*]").replace("?", "[?]")


def fits(name: str, pattern: str) -> bool:
    """Whether one name matches. The usual patterns are tried by hand, so that a launch needs no `re`."""
    if not is_pattern(start := pattern.removesuffix("*")):
        return name == pattern if start == pattern else name.startswith(start)
    from fnmatch import fnmatchcase

    return fnmatchcase(name, pattern)


def fills(pieces: Sequence[str], text: str) -> bool:
    """Whether the text is these literal pieces, with anything between each and the next."""
    if len(pieces) == 1:
        return text == pieces[0]
    first, *middle, last = pieces
    at, end = len(first), len(text) - len(last)
    if at > end or not (text.startswith(first) and text.endswith(last)):
        return False
    for piece in middle:
        if (at := text.find(piece, at, end)) < 0:
            return False
        at += len(piece)
    return True


def covers(pattern: str, path: str) -> bool:
    """Whether the absolute pattern matches `path` or a folder above it."""
    parts = pattern.strip("/").split("/")
    places = _past_stars(parts, {0})
    for name in path.strip("/").split("/"):
        if len(parts) in places:
            return True
        stay = {at for at in places if parts[at] == "**"}
        places = _past_stars(parts, stay | {at + 1 for at in places if fits(name, parts[at])})
    return len(parts) in places


def _past_stars(parts: list[str], places: set[int]) -> set[int]:
    """Add the places reached when a `**` matches no folder at all."""
    for at, part in enumerate(parts):
        if part == "**" and at in places:
            places.add(at + 1)
    return places
