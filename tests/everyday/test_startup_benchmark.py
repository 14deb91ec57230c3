"""The start-up benchmark still runs. Its figures are not judged here."""

import json
from pathlib import Path

from tests.support.box import succeeded
from tests.support.requirements import require

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_the_benchmark_times_every_case_and_leaves_the_users_state_alone(user_box):
    require("bwrap")
    for name in ("startup.py", "timing.py"):
        user_box.write(name, (BENCHMARKS / name).read_text())
    report = json.loads(succeeded(user_box.host(user_box.python, "startup.py", "--rounds=2", "--json")))
    assert list(report["cases"]) == [
        "python -c pass",
        "bwrap true",
        "capwrap run -- true",
        "capwrap.run(), warm",
    ]
    assert [*user_box.state.iterdir(), *user_box.home.iterdir()] == []
