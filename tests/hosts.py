"""Two hosts with addresses of their own: network namespaces, joined by a cable and nothing else."""

import contextlib
import os
import signal
import subprocess
import uuid

from tests.launch import TORCHRUN

ADDRESSES = ["192.0.2.1", "192.0.2.2"]


def ip(command):
    return subprocess.run(["ip", *command.split()], check=True, stdout=subprocess.PIPE).stdout


class Hosts(contextlib.ExitStack):
    def connect(self):
        self.names = [f"torch_ext-{uuid.uuid4().hex}" for _ in ADDRESSES]
        for host, name in enumerate(self.names):
            ip(f"netns add {name}")
            self.callback(ip, f"netns delete {name}")
            self.callback(self.kill_processes, host)
        ip(f"-n {self.names[0]} link add eth0 type veth peer name eth0 netns {self.names[1]}")
        for name, address in zip(self.names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev eth0")
            ip(f"-n {name} link set lo up")
            ip(f"-n {name} link set eth0 up")
        return self

    def torchrun(self, *arguments):
        """Starts one rank on each host, and returns the two launchers."""
        options = ["--nnodes=2", "--nproc-per-node=1", f"--master-addr={ADDRESSES[0]}"]
        return [
            subprocess.Popen(
                [
                    *("ip", "netns", "exec", name),
                    # Ranks that see each other's processes would share memory.
                    *("unshare", "--pid", "--fork", "--mount-proc"),
                    *(*TORCHRUN, *options, f"--node-rank={host}"),
                    *map(str, arguments),
                ],
                env={**os.environ, "GLOO_SOCKET_IFNAME": "eth0"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for host, name in enumerate(self.names)
        ]

    def cut_power(self, host):
        """The cable goes first, so that the other host is told nothing."""
        ip(f"-n {self.names[host]} link set eth0 down")
        self.kill_processes(host)

    def kill_processes(self, host):
        for pid in ip(f"netns pids {self.names[host]}").split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
