"""Bundles of bytecode, in a copy of the install that the test may change."""

import json
import os
import shutil
from pathlib import Path

import pytest

import capwrap
from capwrap.profile.loader import built_in_folder
from tests.support.box import succeeded

LAUNCH = "from capwrap.cli.main import main; main()"
DESCRIBE = """
import json, sys
if sys.argv[1:]:
    from capwrap.bundles import preload
    preload("test", "capwrap.sandbox.plan")
import capwrap.sandbox.plan
print(json.dumps({
    name: [
        module.__file__, module.__package__, getattr(module, "__path__", None), module.__spec__.name,
        module.__spec__.origin, module.__spec__.cached, module.__spec__.has_location, module.__loader__.path,
        sorted(vars(module).keys() - {"__cached__", "bundles"}),
    ]
    for name, module in sys.modules.items() if name.startswith("capwrap") and name != "capwrap.bundles"
}))
"""


class Install:
    def __init__(self, box):
        self.box, self.folder = box, box.root / "install"
        package = self.folder / "capwrap"
        shutil.copytree(Path(capwrap.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copytree(built_in_folder(), package / "profile/builtin", dirs_exist_ok=True)
        for path in (self.folder, *self.folder.rglob("*")):
            os.chown(path, box.uid, box.gid)

    def bundles(self):
        return {path.name.partition(".bundle.")[0]: path for path in self.folder.rglob("*.bundle.*")}

    def python(self, *arguments):
        return self.box.host("env", f"PYTHONPATH={self.folder}", self.box.python, *arguments)

    def launch(self, *flags, command=("echo", "ran")):
        """Its output, and the modules of capwrap's that were imported one by one."""
        result = self.python(*flags, "-X", "importtime", "-c", LAUNCH, "run", "--", *command)
        names = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        return result, {name for name in names if name.startswith("capwrap.")}


@pytest.fixture
def install(user_box):
    return Install(user_box)


def test_a_second_launch_takes_its_modules_from_bundles(install):
    result, first = install.launch()
    assert succeeded(result) == "ran\n"
    assert {"capwrap.profile.compiler", "capwrap.supervisor.worker", "capwrap.sandbox.tree"} <= first
    written = {name: path.stat().st_ino for name, path in install.bundles().items()}
    result, second = install.launch()
    assert succeeded(result) == "ran\n"
    assert second == {"capwrap.bundles", "capwrap.cli", "capwrap.cli.main"}
    assert {name: path.stat().st_ino for name, path in install.bundles().items()} == written


def test_a_bundled_module_is_like_an_imported_one(install):
    imported = json.loads(succeeded(install.python("-c", DESCRIBE)))
    succeeded(install.python("-c", DESCRIBE, "write it"))
    assert "test" in install.bundles()
    assert json.loads(succeeded(install.python("-c", DESCRIBE, "read it"))) == imported


def test_a_changed_source_wins_over_its_bundle(install):
    missing = ("no-such-command",)
    assert "command not found" in install.launch(command=missing)[0].stderr
    source = install.folder / "capwrap/supervisor/command.py"
    source.write_text(source.read_text().replace("command not found", "the edit is in force"))
    for _ in range(2):
        result, imported = install.launch(command=missing)
        assert "the edit is in force" in result.stderr
    assert "capwrap.supervisor.command" not in imported


@pytest.mark.parametrize("kept", [0, 0.001, 0.02, 0.5, 0.999])
def test_a_bundle_that_was_cut_short_is_made_again(install, kept):
    succeeded(install.launch()[0])
    for path in install.bundles().values():
        os.truncate(path, int(path.stat().st_size * kept))
    result, imported = install.launch()
    assert succeeded(result) == "ran\n"
    assert "capwrap.profile.compiler" in imported
    assert "capwrap.profile.compiler" not in install.launch()[1]


def test_a_copied_install_does_not_run_the_originals_code(install):
    succeeded(install.launch()[0])
    original, install.folder = install.folder, install.folder.with_name("copy")
    shutil.copytree(original, install.folder)
    described = json.loads(
        succeeded(install.python("-c", DESCRIBE.replace('"test"', '"groundwork"'), "read"))
    )
    assert {Path(facts[0]).is_relative_to(install.folder) for facts in described.values()} == {True}


def test_a_bundle_takes_on_what_it_lacked(install):
    program = "from capwrap.bundles import preload; preload('test', 'capwrap.sandbox.plan')"
    succeeded(install.python("-c", f"import capwrap.authority.policy; {program}"))
    for expected in (True, False):
        result = install.python("-X", "importtime", "-c", program)
        assert ("capwrap.authority.policy" in result.stderr) is expected


def test_an_install_that_cannot_be_written_launches_without_bundles(install):
    succeeded(install.python("-m", "compileall", "-q", str(install.folder)))
    cache = install.folder / "capwrap/__pycache__"
    before = sorted(cache.iterdir())
    cache.chmod(0o555)
    assert succeeded(install.launch()[0]) == "ran\n"
    cache.chmod(0o755)
    assert sorted(cache.iterdir()) == before


@pytest.mark.parametrize("flag", ["-B", "-O"])
def test_no_bundle_is_written_where_the_usual_bytecode_would_not_be(install, flag):
    assert succeeded(install.launch(flag)[0]) == "ran\n"
    assert not install.bundles().keys() & {"shell", "groundwork", "supervisor", "keeper"}
