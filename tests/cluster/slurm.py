"""A real Slurm cluster on the two nodes."""

import os
from contextlib import ExitStack

from tests.cluster.network import NODES, program

CONFIG = """\
ClusterName=test
SlurmctldHost=n1({n1})
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
# A requeued job waits until its old credential has expired: 120 s by default.
AuthInfo=socket={folder}/munge,cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
KillWait=30
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,sched_min_interval=0,batch_sched_delay=0,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=DEFAULT CPUs=2 RealMemory=16000 Gres=gpu:a100:2
NodeName=n1 NodeAddr={n1}
NodeName=n2 NodeAddr={n2}
PartitionName=DEFAULT Nodes=ALL State=UP PriorityTier=1
PartitionName=low PreemptMode=REQUEUE GraceTime=0 Default=YES
PartitionName=graced PreemptMode=REQUEUE GraceTime=30
PartitionName=cancelling PreemptMode=CANCEL GraceTime=0
PartitionName=high PreemptMode=OFF PriorityTier=2
"""


class Slurm(ExitStack):
    def __init__(self, folder, network):
        super().__init__()
        self.folder = folder
        self.network = network
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf")}

    def start(self):
        folder = self.folder
        addresses = {node: self.network.address(node) for node in NODES}
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, **addresses))
        # The version 2 plugin asks systemd for a scope, and slurmd dies without one.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        # Slurm counts a GPU only if it has a device file.
        (folder / "gres.conf").write_text("Name=gpu Type=a100 File=/dev/zero\nName=gpu Type=a100 File=/dev/full\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge", *files]
        self._serve("n1", munged, ["munge", "--no-input", f"--socket={folder}/munge"])
        self._serve("n1", ["slurmctld", "-D"], ["sh", "-c", "ss -Hltn sport 6817 | grep -q ."])
        for node in NODES:
            self._serve(node, ["slurmd", "-D"], ["sh", "-c", f"sinfo -h -n {node} -o %t | grep -qx idle"])

    def run(self, *argv):
        return self.network.run("n1", argv, self.environment)

    def preempt(self, seconds=1):
        """Submits a job that takes the whole cluster for that long. Returns its id at once."""
        options = ["--partition=high", "--nodes=2", "--exclusive", "--output=/dev/null"]
        return self.run("sbatch", "--parsable", *options, f"--wrap=sleep {seconds}").strip()

    def _serve(self, node, argv, ready):
        name, *arguments = argv
        log = self.folder / f"{name}-{node}.log"
        self.enter_context(self.network.serve(node, [program(name), *arguments], log, ready, self.environment))
