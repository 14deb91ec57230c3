import pytest

from tests.support.clients import User


@pytest.fixture
def user(tmp_path):
    with User(tmp_path) as made:
        yield made
