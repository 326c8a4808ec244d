import socket
import stat
from queue import SimpleQueue

import pytest

from launch.cluster.nodes import rendezvous
from launch.cluster.nodes.link import Link, prove
from pipeline.errors import InputError
from training.distributed.collective_test import rounds, verdict


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    monkeypatch.setenv(rendezvous.ADDRESS_VARIABLE, "127.0.0.1")
    monkeypatch.setattr(rendezvous, "interfaces", dict)


def test_only_a_node_that_can_read_the_invitation_joins(tmp_path):
    welcomed = SimpleQueue()
    with rendezvous.inviting(str(tmp_path), "job", welcomed.put):
        (invitation,) = tmp_path.glob("logs/*")
        assert stat.S_IMODE(invitation.stat().st_mode) == 0o600
        node = rendezvous.join(str(tmp_path), "job", 30, is_expected=True)
        launcher = welcomed.get(timeout=30)
        with (
            socket.create_connection(node.getpeername()) as stranger,
            pytest.raises(OSError, match=r"not this job's|reset"),
        ):
            prove(stranger, b"guessed", is_launcher=False)
    assert welcomed.empty() and not invitation.exists()
    with pytest.raises(InputError, match="does not see the run folder"):
        rendezvous.join(str(tmp_path), "job", 0.1, is_expected=True)

    ours, theirs = Link(launcher, 30, print), Link(node, 30, print)
    ours.send("large", text="é" * 3_000_000)
    ours.close()
    assert theirs.receive(30)["text"] == "é" * 3_000_000
    with pytest.raises(ConnectionError, match="closed"):
        for _ in range(300):
            theirs.receive(0.1)
    theirs.close()


@pytest.mark.parametrize("nodes", range(3, 9))
def test_the_collective_test_names_any_one_bad_node(nodes):
    names, planned = [f"host{node}" for node in range(nodes)], rounds(nodes)
    assert all(len(members := sum(groups, ())) == len(set(members)) for groups in planned)
    for bad in range(nodes):
        failures = [(group, "timed out") for groups in planned[1:] for group in groups if bad in group]
        assert verdict(failures, names).startswith(f"The collective test failed on host{bad}: timed out")
        assert "failed between" in verdict(failures[:1], names)
    assert "NCCL_SOCKET_IFNAME" in verdict([(group, "timed out") for groups in planned[1:] for group in groups], names)
