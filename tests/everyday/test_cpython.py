"""CPython's own tests of the operating system give the same results under `default` as unconfined.

Results are compared test by test. cpython_differences.toml lists those that may differ, and why.
"""

import contextlib
import importlib.util
import subprocess
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.box import CAPWRAP, Box
from tests.support.requirements import unavailable

# Each module, and a number of its tests that must pass: a run that skips everything proves nothing.
MODULES = {
    "test_multiprocessing_fork": 300,
    "test_subprocess": 250,
    "test_os": 220,
    "test_shutil": 100,
    "test_tempfile": 90,
    "test_pty": 5,
}
DIFFERENCES = tomllib.loads(Path(__file__).with_name("cpython_differences.toml").read_text())["difference"]


class Run:
    """One module's tests, started in a box of their own."""

    def __init__(self, box, module, confined, only=()):
        self.box = box
        wrapper = [CAPWRAP, "run", "--"] if confined else []
        selection = [f"--match={test}" for test in only]
        regrtest = [box.python, "-m", "test", "--verbose", "--junit-xml", box.workspace / "results.xml"]
        with box.write(box.outside / "log", "").open("w") as log:
            self.process = box.host_popen(
                *wrapper,
                *regrtest,
                *selection,
                f"--tempdir={box.workspace}",
                module,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def outcomes(self):
        """Wait, and return "passed", "skipped" or "failed" by test name."""
        self.process.wait()
        results = self.box.workspace / "results.xml"
        assert results.exists(), self.log()
        return {case.get("name"): outcome(case) for case in ElementTree.parse(results).iter("testcase")}

    def log(self):
        return (self.box.outside / "log").read_text(errors="replace")


def outcome(case):
    tags = {child.tag for child in case}
    return "failed" if tags & {"error", "failure"} else "skipped" if "skipped" in tags else "passed"


def differences(unconfined, confined):
    pairs = {test: (unconfined.get(test), confined.get(test)) for test in unconfined | confined}
    return {test: pair for test, pair in pairs.items() if pair[0] != pair[1]}


def unexplained(found, user):
    listed = {
        (test, each["confined"]) for each in DIFFERENCES if user in each["as"] for test in each["tests"]
    }
    return {test: pair for test, pair in found.items() if (test, pair[1]) not in listed}


@pytest.mark.timeout(600)
def test_cpython_suites_pass_as_they_do_unconfined(identity):
    if not importlib.util.find_spec("test.test_os"):
        unavailable("CPython's test suite is not installed (Debian: libpython3.X-testsuite)")
    user = "root" if identity[0] == 0 else "user"
    with contextlib.ExitStack() as boxes:

        def start(module, only=()):
            return [Run(boxes.enter_context(Box(*identity)), module, side, only) for side in (False, True)]

        # These mostly sleep, so all run at once.
        runs = {module: start(module) for module in MODULES}
        results = {module: [run.outcomes() for run in pair] for module, pair in runs.items()}

        surprises = {}
        for module, (unconfined, confined) in results.items():
            found = unexplained(differences(unconfined, confined), user)
            assert unconfined.keys() == confined.keys(), runs[module][1].log()
            assert list(confined.values()).count("passed") >= MODULES[module], runs[module][1].log()
            if found:
                # Some of them have deadlines that a crowded machine misses. A real difference repeats.
                again = start(module, only=found)
                repeated = [run.outcomes() for run in again]
                assert repeated[1].keys() >= found.keys(), again[1].log()
                surprises |= unexplained(differences(*repeated), user)
                print(f"{module}: ran again: {found}\n{again[1].log()}")
        assert not surprises, f"(unconfined, confined): {surprises}"
