"""A real sshd on each node, with keys made for this session."""

import subprocess
from contextlib import ExitStack

from tests.cluster.network import NODES, OFFLINE, after, program

SERVER = """\
HostKey {folder}/host
AuthorizedKeysFile {folder}/user.pub
AuthenticationMethods publickey
StrictModes no
PidFile none
PermitUserRC no
SetEnv HOME={folder}/home {variables}
"""
CLIENT = """\
IdentityFile {folder}/user
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile {folder}/known_hosts
UpdateHostKeys no
BatchMode yes
"""


class Sshd(ExitStack):
    def __init__(self, folder, network):
        super().__init__()
        self.folder = folder
        self.network = network
        self.options = ["-F", str(folder / "ssh_config")]

    def start(self):
        folder = self.folder
        (folder / "home").mkdir()
        for key in ("host", "user"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        (folder / "known_hosts").write_text(f"* {(folder / 'host.pub').read_text()}")
        (folder / "ssh_config").write_text(CLIENT.format(folder=folder))
        variables = " ".join(f"{name}={value}" for name, value in OFFLINE.items())
        (folder / "sshd_config").write_text(SERVER.format(folder=folder, variables=variables))
        # sshd needs /run/sshd, which only its system service makes.
        steps = [["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run"], ["mkdir", "/run/sshd"]]
        sshd = after(steps, [program("sshd"), "-D", "-e", "-f", folder / "sshd_config"])
        for node in NODES:
            ready = ["ssh", *self.options, node, "true"]
            self.enter_context(self.network.serve(node, sshd, folder / f"{node}.log", ready))
