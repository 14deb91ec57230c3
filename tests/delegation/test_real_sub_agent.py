"""The real Claude CLI as a sub-agent, against a scripted model."""

from tests.support.agents.rig import Rig
from tests.support.agents.script import Read, Run
from tests.support.box import CAPWRAP, succeeded

PARENT = 'extends = ["default", "claude"]\n[needs]\ninvoke = ["tool:harness:Read", "tool:harness:Edit"]\n'


def under(box, tool):
    box.write("parent.toml", PARENT)
    box.write(
        "child.toml", f'extends = ["claude"]\n[needs]\nread = ["."]\ninvoke = ["tool:harness:{tool}"]\n'
    )
    return [
        CAPWRAP,
        "run",
        "-p",
        "parent.toml",
        "--delegate",
        "--execute",
        "claude",
        "--",
        "capwrap",
        "run",
        "-p",
        "child.toml",
        "--",
    ]


def test_claude_as_a_sub_agent_has_a_subset_of_its_parents_tools(user_box):
    given = user_box.write("given.txt", "given words\n")
    with Rig(user_box, "claude", [Read(given), Run("touch ran")]) as rig:
        refused = rig.headless(under=under(user_box, "Bash"))
        assert (refused.returncode, rig.model.requests) == (125, [])
        assert "invoke tool:harness:Bash is more than this session may pass on" in refused.stderr
        succeeded(rig.headless(under=under(user_box, "Read")))
    assert set(rig.model.tools) - {"DeferredToolPlaceholder"} == {"Read"}  # which is not a tool to call
    assert "given words" in rig.model.results[0]
    assert not (user_box.workspace / "ran").exists()
    assert rig.model.keys == {rig.key}
    assert rig.elsewhere.asked == []
