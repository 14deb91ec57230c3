import pytest

from capwrap.cli.app import dispatch


@pytest.fixture
def grants(tmp_path, monkeypatch, capsys):
    """Run `capwrap grants` in an empty folder, and return its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return lambda *arguments: (dispatch(["grants", *arguments]), *capsys.readouterr())
