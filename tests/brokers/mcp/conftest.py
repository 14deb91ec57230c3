import pytest

from tests.support.mcp.rig import Rig


@pytest.fixture
def rig():
    with Rig() as made:
        yield made


@pytest.fixture
def table(rig):
    return rig.table
