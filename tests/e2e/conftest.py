"""Fixtures for the end-to-end tests."""

import pytest
from support.docker import docker_engine


@pytest.fixture(scope="session")
def docker():
    """A private engine, which fails and never skips for root. Each xdist worker has its own."""
    with docker_engine() as engine:
        yield engine
