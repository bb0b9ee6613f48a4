"""A real SLURM of two nodes, each in a network namespace of its own. Nothing outside its folder changes."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import namespaces
import psutil

from support import scripts

NODES = ("node1", "node2")
SETTINGS = """
ClusterName=test
SlurmctldHost=node1({addresses[0]})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=bf_interval=2,sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node1 NodeAddr={addresses[0]} CPUs=4 Gres=gpu:2
NodeName=node2 NodeAddr={addresses[1]} CPUs=4 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def available():
    return all(map(shutil.which, ("sbatch", "slurmd", "slurmctld", "munged"))) and namespaces.available()


class Cluster(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def __enter__(self):
        super().__enter__()
        try:
            self._start(self.folder)
        except BaseException:
            self.close()
            raise
        return self

    def _start(self, folder):
        self._network = self.enter_context(namespaces.Hosts())
        self.callback(self._end_all)
        (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder, addresses=namespaces.ADDRESSES))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # which does nothing unless it is asked to
        names = zip(("127.0.0.1", *namespaces.ADDRESSES), ("localhost", *NODES), strict=True)
        (folder / "hosts").write_text("".join(f"{address} {name}\n" for address, name in names))
        (folder / "munge.key").write_bytes(os.urandom(64))
        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log"))
        self._daemon(0, "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        scripts.eventually((folder / "munge.socket").exists)
        self._daemon(0, "slurmctld", "-D")
        for node, name in enumerate(NODES):
            self._daemon(node, "slurmd", "-D", "-N", name)
        scripts.eventually(lambda: self.run("sinfo", "-h", "-o", "%D %t").split() == ["2", "idle"], 60)

    def _on(self, node):
        own_name = 'mount --bind "$0" /etc/hosts && hostname "$1" && shift && exec "$@"'
        path = f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"
        inside = self._network.inside(node, [f"SLURM_CONF={self.folder}/slurm.conf", path])
        return [*inside, "unshare", "--uts", "sh", "-c", own_name, self.folder / "hosts", NODES[node]]

    def _daemon(self, node, *command):
        self.enter_context(scripts.started([*self._on(node), *command], self.folder, stdout=subprocess.DEVNULL))

    def _end_all(self):
        """A step's daemon leaves its parent, so it is known by the namespace that this has made."""
        for name in self._network.names:
            for process in subprocess.check_output(["ip", "netns", "pids", name]).split():
                with contextlib.suppress(psutil.NoSuchProcess):
                    psutil.Process(int(process)).kill()

    def run(self, *command, cwd=None):
        return scripts.finish([*self._on(0), *command], cwd=cwd)

    def submit(self, folder, script, *options):
        batch_script = scripts.write(folder, script, "job.sh")
        return self.run("sbatch", "--parsable", "--output=log", *options, batch_script, cwd=folder).strip()

    def wait_for(self, job, folder):
        """Return the log of a job that must end well."""
        scripts.eventually(lambda: not self.run("squeue", "-h", "-j", job).strip(), 200)
        log = (folder / "log").read_text()
        assert "JobState=COMPLETED" in self.run("scontrol", "show", "job", job), log
        return log
