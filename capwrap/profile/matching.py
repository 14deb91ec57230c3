"""The paths that a glob matches now. Only `**` walks a tree, and it follows no symlink."""

import os

from capwrap.authority.globs import fits, is_pattern
from capwrap.authority.hints import Iterator
from capwrap.profile.survey import Survey


def matches(pattern: str, survey: Survey) -> list[str]:
    parts = [part for part in pattern.split("/") if part not in ("", ".")]
    while parts[-1:] == ["**"]:  # a path already stands for all that is beneath it
        parts.pop()
    paths = [""]
    for part in parts:
        if part == "**":
            paths = list(dict.fromkeys(folder for path in paths for folder in _folders(path, survey)))
        elif is_pattern(part):
            paths = [f"{path}/{name}" for path in paths for name in _fitting(survey.names(path or "/"), part)]
        else:
            paths = [f"{path}/{part}" for path in paths]
    return [path or "/" for path in paths if _is_there(path or "/", survey)]


def fixed_part(pattern: str) -> tuple[str, str]:
    """The folder that a pattern starts from, and the rest of it."""
    parts = pattern.split("/")
    first = next((at for at, part in enumerate(parts) if is_pattern(part)), len(parts))
    return "/".join(parts[:first]) or ("/" if pattern.startswith("/") else "."), "/".join(parts[first:])


def _fitting(names: list[str], part: str) -> list[str]:
    if part.endswith("*") and not is_pattern(part[:-1]):  # the usual case, in what may be a long list
        return [name for name in names if name.startswith(part[:-1])]
    return [name for name in names if fits(name, part)]


def _is_there(path: str, survey: Survey) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        survey.note_error(path, error)
        return False
    except ValueError:
        return False
    return survey.shows(path)


def _folders(top: str, survey: Survey) -> Iterator[str]:
    waiting = [top]
    while waiting:
        if not survey.shows((folder := waiting.pop()) or "/"):
            continue
        yield folder
        try:
            with os.scandir(folder or "/") as entries:
                waiting += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
        except OSError as error:
            survey.note_error(folder, error)
