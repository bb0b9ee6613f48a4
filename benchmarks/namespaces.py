"""Two hosts on one machine: network namespaces joined by a link that can be slowed or cut."""

import contextlib
import os
import shutil
import subprocess
import sys

ADDRESSES = ("10.77.0.1", "10.77.0.2")
INTERFACE = "link0"


def _run(*command):
    subprocess.run(command, check=True, capture_output=True, timeout=20)


def available():
    if not (shutil.which("ip") and shutil.which("unshare")):
        return False
    try:
        with Hosts():
            return True
    except subprocess.SubprocessError:
        return False


class Hosts(contextlib.ExitStack):
    def __enter__(self):
        super().__enter__()
        self.names = [f"instep-{os.getpid()}-{host}" for host in range(2)]
        try:
            for name in self.names:
                _run("ip", "netns", "add", name)
                self.callback(_run, "ip", "netns", "delete", name)
            peer = ("peer", "name", INTERFACE, "netns", self.names[1])
            _run("ip", "-n", self.names[0], "link", "add", "name", INTERFACE, "type", "veth", *peer)
            for name, address in zip(self.names, ADDRESSES, strict=True):
                _run("ip", "-n", name, "address", "add", f"{address}/24", "dev", INTERFACE)
                for interface in ("lo", INTERFACE):
                    _run("ip", "-n", name, "link", "set", interface, "up")
        except BaseException:
            self.close()
            raise
        return self

    def limit_rate(self, rate):
        for name in self.names:
            shaper = ("tbf", "rate", rate, "burst", "256kb", "latency", "100ms")
            _run("tc", "-n", name, "qdisc", "add", "dev", INTERFACE, "root", *shaper)

    def cut(self):
        _run("ip", "-n", self.names[1], "link", "set", INTERFACE, "down")

    def mend(self):
        _run("ip", "-n", self.names[1], "link", "set", INTERFACE, "up")

    def inside(self, host, variables=(f"GLOO_SOCKET_IFNAME={INTERFACE}",)):
        """The start of a command for one host. Each has a /dev/shm of its own, as real hosts do."""
        own_memory = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh")
        interface = ("env", "-u", "GLOO_SOCKET_IFNAME", "-u", "NCCL_SOCKET_IFNAME", *variables)
        return ["ip", "netns", "exec", self.names[host], *own_memory, *interface]

    def torchrun(self, host, *arguments, master=ADDRESSES[0], **options):
        """The command for one host's rank."""
        launcher = (sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={host}")
        return [*self.inside(host, **options), *launcher, f"--master-addr={master}", "--master-port=29500", *arguments]
