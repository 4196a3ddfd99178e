"""Two nodes on this machine: network namespaces on one cable, each with a name that resolves to its own loopback."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest
from harness import Launched
from tiny import ROOT

ADDRESSES, CABLE = ["10.77.0.1", "10.77.0.2"], "cable"
AS_A_HOST = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


class Cluster:
    def __init__(self, folder):
        self.folder, self.names = folder, [f"dflash-{os.getpid()}-{node}" for node in range(2)]

    def launch(self, node, output_dir, *overrides, **variables):
        hosts = self.folder / f"hosts{node}"
        hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 node{node}\n")
        line = ["ip", "netns", "exec", self.names[node], "unshare", "--uts", "sh", "-c", AS_A_HOST, "sh"]
        env = {"NODES": "2", "HEAD": f"{ADDRESSES[0]}:29400", "NPROC": "2", "PYTHON": sys.executable}
        line += [f"node{node}", hosts, ROOT / "launch/nodes.sh"]
        return Launched(output_dir, *overrides, line=line, env=env | variables)

    def cut(self):
        ip("-n", self.names[1], "link", "set", CABLE, "down")


@contextmanager
def two_hosts(folder):
    cluster = Cluster(folder)
    with ExitStack() as made:
        for name in cluster.names:
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
                pytest.skip("network namespaces need root and iproute2")
            made.callback(ip, "netns", "delete", name)
        first, second = cluster.names
        ip("-n", first, "link", "add", CABLE, "type", "veth", "peer", "name", CABLE, "netns", second)
        for name, address in zip(cluster.names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", CABLE)
            for link in ("lo", CABLE):
                ip("-n", name, "link", "set", link, "up")
        yield cluster
