"""Git repositories in a box, made and inspected outside the sandbox."""

from tests.support.box import succeeded
from tests.support.requirements import require

AUTHOR = "Zoë Example <zoe@example.test>"
IDENTITY = "[user]\n\tname = Zoë Example\n\temail = zoe@example.test\n"


def git(box, *args, cwd="."):
    """Run git unconfined. It brings its own identity, leaving the user's configuration to the test."""
    settings = ["user.name=Fixture", "user.email=fixture@example.test", "protocol.file.allow=always"]
    options = [word for setting in settings for word in ("-c", setting)]
    return succeeded(box.host(require("git"), *options, *args, cwd=cwd)).rstrip("\n")


def commit(box, files, cwd="."):
    for name, text in files.items():
        box.write(box.workspace / cwd / name, text)
    git(box, "add", "--all", cwd=cwd)
    git(box, "commit", "-m", f"Write {', '.join(files)}", cwd=cwd)


def make_repository(box, path="."):
    """Make a repository whose branch `main` has one commit, of notes.txt."""
    path = box.mkdir(path)
    git(box, "init", "--initial-branch=main", cwd=path)
    commit(box, {"notes.txt": "first\n"}, cwd=path)
    return path


def last_commit(box, cwd="."):
    """Return the author and subject of HEAD."""
    return tuple(git(box, "log", "-1", "--format=%an <%ae>%n%s", cwd=cwd).splitlines())
