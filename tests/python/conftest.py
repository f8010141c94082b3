import contextlib
import functools
import tempfile
import uuid
from pathlib import Path

import pytest

import tensorferry as ferry
from harness import Job, connect


@pytest.fixture(scope="session")
def cluster():
    with ferry.LocalCluster(nodes=3) as running:
        yield running


@pytest.fixture(params=["local", "remote"])
def client(request, cluster):
    with connect(cluster, 0, remote=request.param == "remote") as connected:
        yield connected


@pytest.fixture(params=["one node", "two nodes", "remote"])
def job(request, cluster):
    """Three ranks."""
    nodes = {"one node": [0, 0, 0], "two nodes": [1, 2, 1], "remote": [0, 1, 2]}[request.param]
    with Job(cluster, nodes, remote=request.param == "remote") as joined:
        yield joined


@pytest.fixture
def model():
    """A name to publish weights under."""
    return uuid.uuid4().hex


@pytest.fixture
def trainer(cluster):
    with connect(cluster, 0) as connected:
        yield connected


@pytest.fixture
def reader(cluster):
    with connect(cluster, 1) as connected:
        yield connected


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened


@pytest.fixture
def folder():
    """Its path is short enough for sockets, unlike that of tmp_path."""
    with tempfile.TemporaryDirectory(dir="/tmp") as path:
        yield Path(path)


@pytest.fixture(scope="module")
def workers(cluster):
    from workers import Workers

    with Workers(4) as pool:
        yield pool


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder in which transformers has saved a family's tiny model."""
    from models import tiny_model

    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        tiny_model(family).save_pretrained(folder)
        return folder

    return save
