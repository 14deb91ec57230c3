import os

import pytest

from capwrap.brokers.mcp import paths


@pytest.fixture
def tree(tmp_path, monkeypatch):
    root = tmp_path.resolve()
    (root / "a/b").mkdir(parents=True)
    links = {"up": "..", "deep": root / "a/b", "chain": "deep/../b", "dangling": "../new/file"}
    links |= {"loop": "loop", "own": "/proc/self/cwd", "blind": "absent/../own", "\u212a": ".."}
    for name, target in links.items():
        (root / "a" / name).symlink_to(target)
    monkeypatch.chdir(root / "a")
    return root


@pytest.mark.parametrize("path", ["", "/a//./b/", "/a/up/a", "/a/deep/new/é", "/a/chain", "/a/dangling"])
def test_an_ordinary_path_leads_where_realpath_says(tree, path):
    assert paths.real(f"{tree}{path}") == os.path.realpath(f"{tree}{path}")


@pytest.mark.parametrize("name", ["loop", "own/b", "blind", "K/new", "b/" * 3000], ids=lambda name: name[:8])
def test_a_path_that_may_lead_elsewhere_for_the_server_is_refused(tree, name):
    with pytest.raises(OSError):
        paths.real(f"{tree}/a/{name}")
