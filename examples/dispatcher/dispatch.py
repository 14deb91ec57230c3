"""Take one Claude process through recon, edit, test and publish, with each state's authority alone.

Run it in a Python project that has src/ and tests/, with ANTHROPIC_API_KEY and GITHUB_TOKEN set:

    python dispatch.py --repo acme/app --branch fix src/wordcount.py "Apostrophes split words"
"""

import argparse
import hashlib
import json
import subprocess
import sys
from pathlib import Path

import capwrap

WORKFLOW = Path(__file__).with_name("workflow.toml")
TESTS = ["python3", "-m", "unittest", "discover", "tests"]
ATTEMPTS = 3
# In this mode Claude takes one prompt after another, and ends each turn with a "result" line.
CLAUDE = [
    *("claude", "--print", "--verbose", "--dangerously-skip-permissions"),
    *("--input-format=stream-json", "--output-format=stream-json"),
]


def turn(session: capwrap.Session, prompt: str) -> None:
    print(json.dumps({"type": "user", "message": {"role": "user", "content": prompt}}), file=session.stdin)
    session.stdin.flush()
    for event in map(json.loads, session.stdout):
        if event["type"] == "result":
            print(
                f"{session.state}: {event.get('result')!r}", flush=True
            )  # as repr, since the agent wrote it
            if not event["is_error"]:
                return
            break
    sys.exit(f"Claude gave up. To see what happened: capwrap log {session.id}")


def blob_id(path: str) -> str:
    """GitHub replaces a file only if it is told which version it replaces."""
    content = Path(path).read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repo", required=True, metavar="OWNER/NAME")
    parser.add_argument("--branch", required=True, help="an existing branch, to which the fix is committed")
    parser.add_argument("--profile", action="append", default=[], help="one more profile")
    parser.add_argument("file", help="the one file that may change, from the project's root")
    parser.add_argument("problem")
    job = parser.parse_args()
    replaced, values = blob_id(job.file), {"file": job.file, "repo": job.repo}
    profiles = [WORKFLOW, *job.profile]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    with capwrap.spawn(CLAUDE, profile=["claude", *profiles], set=values, **pipes) as session:
        turn(session, f"Read src and tests, and find the cause of this. Change nothing yet.\n{job.problem}")
        for _ in range(ATTEMPTS):
            session.advance("edit")
            turn(session, f"Fix it in {job.file}, the only file that you can write.")
            session.advance("test")
            turn(session, f"Run `{' '.join(TESTS)}` and say what fails.")
            # The agent's word that the tests pass earns it nothing. They run again, in a new session.
            if capwrap.run(TESTS, profile=profiles, set=values, state="test").returncode == 0:
                break
        else:
            sys.exit(f"the tests still fail after {ATTEMPTS} attempts, so nothing was published")
        session.advance("publish")
        turn(
            session,
            f"With curl and base64, PUT {job.file} to https://api.github.com/repos/{job.repo}/contents/"
            f"{job.file}, on branch {job.branch}, replacing sha {replaced}. "
            "You have one try, and need no token.",
        )
    print(f"To see every decision: capwrap log {session.id}")


if __name__ == "__main__":
    try:
        main()
    except (capwrap.CapwrapError, OSError) as error:
        sys.exit(str(error))
