import pytest

from tests.support.bundles import tiny_bundle
from tests.support.servers import board, client, new_board

__all__ = ["board", "client", "new_board"]


@pytest.fixture
def busybox(new_board):
    """One board, for what does not depend on the SSH server."""
    return new_board("dropbear")


@pytest.fixture(scope="session")
def old():
    """A bundle to have on a board before `new` is pushed."""
    return tiny_bundle("llama")


@pytest.fixture(scope="session")
def new():
    return tiny_bundle("qwen3")
