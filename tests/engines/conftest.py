import os
import uuid

import pytest

from daemons import Fleet
from servers import ON_A_CPU

os.environ |= ON_A_CPU


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(1200))


@pytest.fixture(scope="module")
def fleet():
    """The coordinator's node, the trainer's and the engine's."""
    with Fleet(3) as running:
        running.await_members()
        yield running


@pytest.fixture
def trainer(fleet):
    with fleet[1].connect() as client:
        yield client


@pytest.fixture
def model():
    """A name to publish weights under."""
    return uuid.uuid4().hex
