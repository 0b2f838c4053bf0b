"""A real Slurm of two nodes on loopback, from a private configuration."""

import contextlib
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from support.projects import wait_until

PROGRAMS = ("munged", "slurmctld", "slurmd", "srun")


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Cluster:
    def __init__(self, folder, first_node):
        self.folder, self.daemons = folder, {}
        text = Path(__file__).with_name("slurm.conf").read_text().replace("@DIR@", str(folder))
        for old, new in zip((16817, 16818, 16819), _free_ports(3), strict=True):
            text = text.replace(f"Port={old}", f"Port={new}")
        (folder / "slurm.conf").write_text(text.replace("CPUs=1 RealMemory=4000", first_node, 1))
        (folder / "gres.conf").write_text("NodeName=n1 Name=gpu File=/dev/null\n" if "gpu" in first_node else "")
        self.environ = {"SLURM_CONF": str(folder / "slurm.conf")}

    def ask(self, *command):
        return subprocess.run(command, env=os.environ | self.environ, capture_output=True, text=True).stdout

    def _start(self, name, *command):
        quiet = subprocess.DEVNULL
        self.daemons[name] = subprocess.Popen(command, env=os.environ | self.environ, stdout=quiet, stderr=quiet)

    def start(self):
        folder = self.folder
        for name in ("state", "spool/n1", "spool/n2"):
            (folder / name).mkdir(parents=True)
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        files = [f"--{kind}-file={folder / kind}" for kind in ("key", "pid", "seed", "log")]
        self._start("munged", "munged", "-F", "-f", *files, "-S", str(folder / "munge.sock"))
        wait_until((folder / "munge.sock").exists)
        self._start("slurmctld", "slurmctld", "-D")
        for node in ("n1", "n2"):
            self._start(node, "slurmd", "-D", "-N", node)
        self.wait_until_idle()

    def wait_until_idle(self):
        wait_until(lambda: self.ask("sinfo", "-N", "-h", "-o", "%t").split() == ["idle", "idle"])

    def stop(self):
        for daemon in reversed(self.daemons.values()):
            daemon.kill()
            daemon.wait()


@contextlib.contextmanager
def running_cluster(first_node="CPUs=1 RealMemory=4000"):
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="slurm") as folder:
        cluster = Cluster(Path(folder), first_node)
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()
