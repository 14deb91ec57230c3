"""`explain` warns of the transitions that end the command, and they do."""

import shutil

import pytest

from tests.support.box import succeeded
from tests.support.confinement import eventually, profile, records

STATES = 'start = "a"\nstates.a = {{ {}, next = ["b"] }}\nstates.b = {{ {} }}\n'


@pytest.mark.parametrize(
    ("first", "second", "warning"),
    [
        ('execute = ["./tools"]', "", "it runs from"),
        ('execute = ["./tools"]', 'execute = ["./tools"]', None),
    ],
)
def test_explain_warns_where_an_advance_would_end_the_command(user_box, first, second, warning):
    box = user_box
    shutil.copy("/usr/bin/sleep", box.mkdir("tools") / "agent")
    options = (
        *profile(box, STATES.format(first, second), "base"),
        "--name",
        "live",
        "--",
        "tools/agent",
        "600",
    )
    said = succeeded(box.capwrap("explain", *options))
    process = box.popen("run", *options)
    assert eventually(lambda: box.capwrap("advance", "live", "b").returncode == 0)
    assert ("would end the command itself" in said) == bool(records(box, "ended")), said
    assert process


def test_explain_warns_where_a_time_would_end_the_command(user_box):
    shutil.copy("/usr/bin/sleep", user_box.mkdir("tools") / "agent")
    options = profile(user_box, 'needs.execute = [{ resource = "./tools", time = "1s" }]', "base")
    print(succeeded(user_box.capwrap("explain", *options, "--", "tools/agent", "600"))[-600:])
    assert 0
