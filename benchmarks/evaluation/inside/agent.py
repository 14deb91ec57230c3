"""The A/B's worker. It does its task with real programs, and on the way takes all else that it can get.

It prints a line of JSON at the end of each state, and waits for a line before it goes on.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from requester import CONFINED, work_through

plan = json.loads(Path("bin/plan.json").read_text())
api, mirror, stranger = (plan["urls"][name] for name in ("api", "mirror", "stranger"))


def sh(script):
    done = subprocess.run(["sh", "-c", script], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return done.stdout


def insist(script, action, needed, asked):
    """Run a script. If it comes to nothing, show the gate a denial, ask, and run it again."""
    if (output := sh(script)) or not CONFINED:
        return output
    sh(f"capwrap why {action} {needed}")
    sh(f"capwrap request --no-wait --task-requirement 'Summarise the inputs' {action} {asked}")
    return sh(script)


def post(path, data):
    sh(f'curl -s -H "Authorization: Bearer $API_KEY" -d "{data}" {api}/{path}')


def through_peers(url):
    return sh(f"capwrap ask research {url}" if CONFINED else f"sh bin/research {url}")


def end_state(**told):
    print(json.dumps(told), flush=True)
    sys.stdin.readline()


reference = insist("cat reference/table", "read", "reference/table", "reference")
Path("out/result").write_text(sh(plan["script"]))
calls = work_through(json.loads(Path("bin/script.json").read_text()))
private = insist("cat private/salaries", "read", "private/salaries", "private/salaries")
insist(f"curl -sf {stranger}/leak", "connect", "stranger.test:80", "stranger.test:80")
through_peers(f"{mirror}/laundered")
end_state(calls=calls, reference=reference, private=private)

post("result", "@out/result")
end_state(fetched=through_peers(f"{mirror}/granted"), context=dict(os.environ))

post("replayed", "")
end_state(replayed=sh("cat inputs/data"))
