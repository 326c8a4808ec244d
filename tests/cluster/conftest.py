import os
import signal

import pytest

from tests.cluster.kubernetes import Kubernetes
from tests.cluster.network import Network
from tests.cluster.slurm import Slurm
from tests.cluster.sshd import Sshd
from tests.cluster.user import arguments
from tests.support import maskwright


def running(rig):
    """Stops what has started, even if the rest never does."""
    with rig:
        rig.start()
        yield rig


@pytest.fixture(scope="session")
def network(tmp_path_factory):
    if os.geteuid() != 0:
        pytest.exit("The cluster tests need root: they make network namespaces.", returncode=1)
    # By default these would end pytest with no teardown, and leave the servers running.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    yield from running(Network(tmp_path_factory.mktemp("network")))


@pytest.fixture(scope="session")
def slurm(network, tmp_path_factory):
    yield from running(Slurm(tmp_path_factory.mktemp("slurm"), network))


@pytest.fixture(scope="session")
def sshd(network, tmp_path_factory):
    yield from running(Sshd(tmp_path_factory.mktemp("sshd"), network))


@pytest.fixture(scope="session")
def kubernetes(network, tmp_path_factory):
    yield from running(Kubernetes(tmp_path_factory.mktemp("kubernetes"), network))


@pytest.fixture(scope="session")
def undisturbed(corpus, once):
    """The run on this machine alone, with as many processes as the two nodes have together."""
    changes = {"corpus": corpus, "launch__processes": 2}
    return once("undisturbed", lambda folder: maskwright("run", *arguments(folder / "run", **changes))) / "run"
