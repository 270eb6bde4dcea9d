"""A real Slurm of one node with four GPUs, on the loopback interface, for the length of a test module."""

import getpass
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from helpers.faults import wait_until

_CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
MpiDefault=none
MailProg=/bin/true
KillWait=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:4 Features=mi355x
PartitionName=main Nodes=ALL Default=YES
PartitionName=spare Nodes=ALL PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


class Slurm:
    def __init__(self, folder):
        self.env = {"SLURM_CONF": str(folder / "slurm.conf")}

    def __call__(self, *command, check=True):
        done = subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout.split()

    def jobs(self, *flags):
        return self("squeue", "--noheader", "--array", "--format=%i", *flags)

    def clear(self):
        if jobs := self.jobs():
            self("scancel", *jobs, check=False)
        wait_until(lambda: not self.jobs())

    def preempt(self):
        """Take the whole node for a moment."""
        self(
            "sbatch", "--wait", "--partition=urgent", "--cpus-per-task=4", "--output=/dev/null", "--wrap=true"
        )


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        return one.getsockname()[1], two.getsockname()[1]


@contextmanager
def local_slurm(folder):
    pytest.importorskip("submitit", reason="needs the slurm extra")
    daemons = [shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in ("slurmctld", "slurmd")]
    if not all(daemons) or not shutil.which("sbatch") or os.geteuid():
        pytest.skip("needs root, and Debian's slurmctld, slurmd and slurm-client")
    # These daemons ask for no credentials, and they listen on the address of the host's name.
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("needs a host name that resolves to the loopback interface")
    for name in ("state", "spool"):
        (folder / name).mkdir()
    for i in range(4):
        (folder / f"gpu{i}").symlink_to(os.devnull)  # any character device will do
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
    (folder / "slurm.conf").write_text(
        _CONFIG.format(folder=folder, ports=_free_ports(), user=getpass.getuser())
    )
    slurm = Slurm(folder)
    with ExitStack() as stack:
        log = stack.enter_context((folder / "daemons.log").open("w"))
        for command in ([daemons[0], "-D"], [daemons[1], "-D", "-N", "localhost"]):
            daemon = subprocess.Popen(command, env=os.environ | slurm.env, stdout=log, stderr=log)
            stack.callback(daemon.wait, 60)
            stack.callback(daemon.terminate)
        wait_until(lambda: "idle" in slurm("sinfo", "--noheader", "--format=%T", check=False), 60)
        stack.callback(slurm.clear)
        yield slurm
