"""Wheels for offline installs, packed again from what is installed beside the tests."""

import importlib.metadata
import zipfile

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.requirements import unavailable

INSTALLER_FILES = {"INSTALLER", "RECORD", "REQUESTED", "direct_url.json"}


def fill_wheelhouse(folder, *requirements):
    """Put a wheel of each requirement, and of all that it depends on, in the folder."""
    pending, packed = [Requirement(text) for text in requirements], set()
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name).replace("-", "_")
        if name in packed or (requirement.marker and not requirement.marker.evaluate({"extra": ""})):
            continue
        try:
            distribution = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            unavailable(f"{name} is not installed beside the tests")
        _pack(name, distribution, folder)
        packed.add(name)
        pending += map(Requirement, distribution.requires or ())
    return folder


def _pack(name, distribution, folder):
    tag = next(line[5:] for line in distribution.read_text("WHEEL").splitlines() if line.startswith("Tag: "))
    if tag.startswith("py2-"):
        tag = tag.replace("py2", "py2.py3")
    # Scripts (under ..) and bytecode are made by the installer, as are some of the metadata files.
    files = [
        file
        for file in distribution.files
        if file.parts[0] != ".." and file.suffix != ".pyc" and file.name not in INSTALLER_FILES
    ]
    record = next(str(file) for file in distribution.files if file.match("*.dist-info/RECORD"))
    with zipfile.ZipFile(folder / f"{name}-{distribution.version}-{tag}.whl", "w") as wheel:
        for file in files:
            wheel.writestr(str(file), file.read_binary())
        wheel.writestr(record, "".join(f"{file},,\n" for file in [*files, record]))
