"""Real clients, given nothing but the broker's variables and files, against real servers on loopback."""

import base64
import contextlib
import json
import os
import pwd
import subprocess
import sys
import tarfile
import tempfile

import pytest

from capwrap.brokers.net import credentials
from tests.support.net.origin import git_backend
from tests.support.net.rig import eventually
from tests.support.net.servers import Server, closed_port
from tests.support.net.table import Grant
from tests.support.requirements import require, unavailable
from tests.support.wheelhouse import fill_wheelhouse

IDENTITY = ["-c", "user.name=Test", "-c", "user.email=test@example.test"]


def host(folder, program, *arguments):
    command = [require(program), *map(str, arguments)]
    env = {"HOME": str(folder), "PATH": os.defpath}
    return succeeded(subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True))


def succeeded(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextlib.contextmanager
def running(*command):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


@pytest.fixture
def sockets(keep):
    """A folder with a path short enough for Unix sockets."""
    return keep(tempfile.TemporaryDirectory(prefix="capwrap-"))


@pytest.fixture
def remote(tmp_path):
    """A bare repository with one commit."""
    host(tmp_path, "git", "init", "--quiet", "--initial-branch=main", "seed")
    host(tmp_path, "git", "-C", "seed", *IDENTITY, "commit", "--allow-empty", "--message=first")
    host(tmp_path, "git", "clone", "--bare", "seed", "app.git")
    return tmp_path / "app.git"


def clone_and_push(rig, url, **options):
    succeeded(rig.run("git", "clone", url, "clone", **options))
    succeeded(rig.run("git", "-C", "clone", *IDENTITY, "commit", "--allow-empty", "--message=second"))
    return rig.run("git", "-C", "clone", "push", **options)


def test_git_over_https_fetches_and_pushes_as_far_as_the_rules_go(launch, origin, remote, secret):
    basic = "Basic " + base64.b64encode(f"git:{secret}".encode()).decode()
    origin.default = git_backend(require("git"), remote.parent, basic)
    key = credentials.declare("git", ["env:REAL_KEY"], {"api.test:443": "Authorization: Basic git:{secret}"})
    fetch = Grant("api.test:443", ("GET /app.git/info/refs", "POST /app.git/git-upload-pack"), "git")
    rig = launch(fetch, hosts={"api.test:443": origin}, credentials=[key])

    assert "403" in clone_and_push(rig, "https://api.test/app.git").stderr
    assert host(remote, "git", "log", "--format=%s") == "first\n"
    rig.authority.grants.append(Grant("api.test:443", ("POST /app.git/git-receive-pack",), "git"))
    succeeded(rig.run("git", "-C", "clone", "push"))
    assert host(remote, "git", "log", "--format=%s") == "second\nfirst\n"


@pytest.fixture
def sshd(keep, tmp_path):
    """OpenSSH's server, run for each connection, which accepts the key in `client_key`."""
    if pwd.getpwuid(os.geteuid()).pw_shell.endswith(("nologin", "false")):
        unavailable("sshd needs the current user to have a login shell")
    for name in ("host_key", "client_key"):
        host(tmp_path, "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", name)
    (tmp_path / "sshd_config").write_text(
        f"HostKey {tmp_path}/host_key\nAuthorizedKeysFile {tmp_path}/client_key.pub\n"
        f"SetEnv HOME={tmp_path}\nStrictModes no\nPermitUserRC no\nKexAlgorithms curve25519-sha256\n"
    )
    command = [require("sshd"), "-i", "-f", tmp_path / "sshd_config", "-E", tmp_path / "sshd.log"]
    if os.geteuid() == 0:  # root's sshd wants /run/sshd, so it gets a /run of its own
        prepare = 'mount -t tmpfs -o mode=755 none /run && mkdir -m 755 /run/sshd && exec "$@"'
        command = ["unshare", "--mount", "sh", "-c", prepare, "sh", *command]
    return keep(Server(lambda connection: subprocess.run(command, stdin=connection, stdout=connection)))


def test_git_over_ssh_signs_with_the_hosts_agent(launch, keep, sshd, remote, sockets, tmp_path):
    agent = f"{sockets}/agent"
    keep(running(require("ssh-agent"), "-D", "-a", agent))
    assert eventually(lambda: os.path.exists(agent))
    host(tmp_path, "env", f"SSH_AUTH_SOCK={agent}", "ssh-add", "client_key")
    (tmp_path / "known").write_text("git.test " + (tmp_path / "host_key.pub").read_text())
    ssh = f"ssh -F none -o BatchMode=yes -o IdentityFile=none -o UserKnownHostsFile={tmp_path}/known"
    env = {"GIT_SSH_COMMAND": ssh, "SSH_AUTH_SOCK": agent}
    rig = launch("git.test:22", agent, hosts={"git.test:22": sshd})

    succeeded(clone_and_push(rig, f"{pwd.getpwuid(os.geteuid()).pw_name}@git.test:{remote}", env=env))
    assert host(remote, "git", "log", "--format=%s") == "second\nfirst\n"
    rig.revoke(Grant(agent))
    assert "Permission denied" in rig.run("git", "-C", "clone", "fetch", env=env).stderr


def test_pip_installs_from_an_index(keyed, origin, tmp_path):
    (wheel,) = fill_wheelhouse(tmp_path, "h11").glob("*.whl")
    page = f'<a href="/{wheel.name}">{wheel.name}</a>'
    origin.routes["/simple/h11/"] = lambda handler: handler.reply(page, headers={"Content-Type": "text/html"})
    origin.routes[f"/{wheel.name}"] = lambda handler: handler.reply(wheel.read_bytes())
    options = ["--index-url=https://api.test/simple", "--target=site", "--disable-pip-version-check"]
    env = {"PIP_CONFIG_FILE": os.devnull}
    succeeded(keyed.run(sys.executable, "-m", "pip", "install", "--no-compile", *options, "h11", env=env))
    assert (tmp_path / "site/h11/__init__.py").exists()


def test_npm_installs_a_scoped_package(keyed, origin, tmp_path):
    manifest = {"name": "@scope/name", "version": "1.0.0"}
    (tmp_path / "manifest").write_text(json.dumps(manifest))
    (tmp_path / "package.json").write_text("{}")
    with tarfile.open(tmp_path / "name.tgz", "w:gz") as archive:
        archive.add(tmp_path / "manifest", "package/package.json")
    versions = {"1.0.0": {**manifest, "dist": {"tarball": "https://api.test/name.tgz"}}}
    listing = json.dumps({"name": "@scope/name", "dist-tags": {"latest": "1.0.0"}, "versions": versions})
    origin.routes["/@scope%2fname"] = lambda handler: handler.reply(listing)
    origin.routes["/name.tgz"] = lambda handler: handler.reply((tmp_path / "name.tgz").read_bytes())
    options = ["--registry=https://api.test/", "--no-audit", "--no-update-notifier", "--fetch-retries=0"]
    succeeded(keyed.run("npm", "install", *options, "@scope/name"))
    assert json.loads((tmp_path / "node_modules/@scope/name/package.json").read_text()) == manifest


def test_nodes_fetch_works_with_no_proxy_settings(launch, origin, key, secret):
    hosts = {"api.test:443": origin, "*.cdn.test:443": origin}
    rig = launch(Grant("api.test:443", credential="key"), "*.cdn.test:443", hosts=hosts, credentials=[key])
    script = """
        for (const name of ["api.test", "a.cdn.test", "other.test"])
            console.log(await fetch(`https://${name}/`).then(got => got.text(), error => error.cause.code))
    """
    output = succeeded(rig.run("node", "--input-type=module", "-e", script, proxy=False))
    assert output.split() == ["ok", "ok", "ENOTFOUND"]
    assert [seen.headers["Authorization"] for seen in origin.requests] == [f"Bearer {secret}", None]


def test_python_accepts_the_certificate_under_strict_checks(keyed):
    script = """if True:
        import ssl, urllib.request
        context = ssl.create_default_context()
        context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN  # as from 3.13
        print(urllib.request.urlopen("https://api.test/", context=context).read())
    """
    assert succeeded(keyed.run(sys.executable, "-c", script)) == "b'ok'\n"


def test_java_which_ignores_proxy_variables(launch, plain_origin, tmp_path):
    (tmp_path / "Get.java").write_text(
        "class Get { public static void main(String[] urls) throws Exception {"
        " java.net.URI.create(urls[0]).toURL().openStream().transferTo(System.out); System.out.flush(); } }"
    )
    require("javac")
    rig = launch("web.test:8080", hosts={"web.test:8080": plain_origin})
    assert succeeded(rig.run("java", "-XX:-UsePerfData", "Get.java", "http://web.test:8080/")) == "ok"


def test_redis_cli(launch, keep, tmp_path):
    with closed_port() as address:
        port = address.partition(":")[2]
    keep(
        running(
            require("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", tmp_path
        )
    )
    rig = launch("db.test:6379", hosts={"db.test:6379": address})
    assert eventually(lambda: rig.run("redis-cli", "-h", "db.test", "set", "name", "kept").stdout == "OK\n")
    rig.revoke(Grant("db.test:6379"))
    assert rig.run("redis-cli", "-h", "db.test", "set", "name", "changed").returncode != 0
    assert host(tmp_path, "redis-cli", "-p", port, "get", "name") == "kept\n"


def stand_in_github(handler):
    pull = {"id": "P", "number": 7, "url": "https://api.test/acme/app/pull/7", "state": "OPEN"}
    repository = {"id": "R", "name": "app", "owner": {"login": "acme"}, "defaultBranchRef": {"name": "main"}}
    query = json.loads(handler.seen.body)["query"]
    if "createPullRequest" in query:
        data = {"createPullRequest": {"pullRequest": pull}}
    elif "mergePullRequest" in query:
        data = {"mergePullRequest": {"clientMutationId": ""}}
    elif "pullRequests(" in query:
        data = {"repository": {"pullRequests": {"nodes": []}}}
    elif "pullRequest(" in query:
        data = {"repository": {"pullRequest": {**pull, "mergeStateStatus": "CLEAN"}}}
    else:
        data = {} if "__type" in query else {"repository": repository}
    handler.reply(json.dumps({"data": data}), headers={"Content-Type": "application/json"})


def test_gh_opens_a_pull_request_and_cannot_merge_it(launch, origin, secret):
    origin.routes["/api/graphql"] = stand_in_github
    headers = {"api.test:443": "Authorization: token {secret}"}
    key = credentials.declare("github", ["env:REAL_KEY"], headers, env="GH_ENTERPRISE_TOKEN")
    rules = ("POST /api/graphql query *", "POST /api/graphql mutation createPullRequest")
    rig = launch(Grant("api.test:443", rules, "github"), hosts={"api.test:443": origin}, credentials=[key])

    def pr(*arguments):
        env = {"GH_HOST": "api.test", "GH_NO_UPDATE_NOTIFIER": "1"}
        return rig.run("gh", "pr", *arguments, "--repo=api.test/acme/app", env=env)

    def merges():
        return [seen for seen in origin.requests if b"mergePullRequest" in seen.body]

    succeeded(rig.run("git", "init", "--quiet"))
    assert "/pull/7" in succeeded(pr("create", "--head=fix", "--base=main", "--title=Fix", "--body=Text"))
    assert "mutation mergePullRequest" in pr("merge", "7", "--merge").stderr
    assert merges() == []
    rig.authority.grants.append(Grant("api.test:443", ("POST /api/graphql mutation merge*",), "github"))
    succeeded(pr("merge", "7", "--merge"))
    assert [seen.headers["Authorization"] for seen in merges()] == [f"token {secret}"]
