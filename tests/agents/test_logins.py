"""The two ways of using a subscription, as docs/agents.md gives them, with no sandbox."""

import json

from tests.support.agents.profile_settings import PLACEHOLDER, move_to_private_home
from tests.support.agents.rig import Rig
from tests.support.agents.script import Run
from tests.support.box import succeeded

CLAUDE_LOGIN = ".claude/.credentials.json"


def claude_login(token):
    login = {"accessToken": token, "expiresAt": 9 * 10**12, "scopes": ["user:inference"]}
    return json.dumps({"claudeAiOauth": login})


def test_claude_takes_a_placeholder_for_its_long_lived_token(user_box):
    with Rig(user_box, "claude", [Run("echo ran")]) as rig:
        rig.env["CLAUDE_CODE_OAUTH_TOKEN"] = rig.env.pop("ANTHROPIC_API_KEY")
        _, secrets = move_to_private_home(rig)
        succeeded(rig.headless())
    assert secrets == {"claude-subscription": rig.key}
    assert rig.model.requests[-1].headers["authorization"] == f"Bearer {PLACEHOLDER}"
    assert (rig.model.results, rig.elsewhere.asked) == (("ran",), [])


def test_claude_uses_a_login_in_the_private_home_and_not_the_users_own(user_box):
    user_box.write(user_box.home / CLAUDE_LOGIN, claude_login("made-up-outside"))
    user_box.write(user_box.root / "private" / CLAUDE_LOGIN, claude_login("made-up-inside"))
    with Rig(user_box, "claude", [Run("echo ran")]) as rig:
        del rig.env["ANTHROPIC_API_KEY"]
        move_to_private_home(rig)
        succeeded(rig.headless())
    assert (rig.model.results, rig.model.keys) == (("ran",), {"made-up-inside"})
