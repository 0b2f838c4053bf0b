"""The process that stands between `kernelkiln run` and the build."""

import os
import signal
import sys
import tempfile

import psutil
import pytest

from kernelkiln.run.processes import is_running
from support.projects import wait_until

# It leaves a server behind, as sccache does, and ends with status 3 when told to.
BUILD = """
import os, pathlib, subprocess, time
server = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
pathlib.Path("partial").write_text(f"{os.getpid()} {server.pid}")
os.rename("partial", "pids")
while not os.path.exists("end"):
    time.sleep(0.02)
os._exit(3)
"""


class Run:
    """A `kernelkiln run` whose build has started."""

    def __init__(self, project, temporary):
        self.root, self.temporary = project.root, temporary
        self.started = project.start(
            sys.executable, "-m", "kernelkiln", "run", "--", sys.executable, "-c", BUILD, TMPDIR=temporary
        )
        wait_until((self.root / "pids").exists)
        self.kernelkiln = psutil.Process(self.started.pid)
        self.build, self.server = (psutil.Process(int(pid)) for pid in (self.root / "pids").read_text().split())
        self.guard = self.build.parent()

    def end_build(self):
        (self.root / "end").touch()
        wait_until(lambda: not is_running(self.build))

    def outcome(self):
        """The exit status, whether the build's server lives, and what is left in the temporary folder."""
        assert "Traceback" not in self.started.communicate()[0]
        return self.started.returncode, is_running(self.server), os.listdir(self.temporary)


@pytest.fixture
def run(empty):
    with tempfile.TemporaryDirectory() as temporary:
        run = Run(empty, temporary)
        yield run
        for process in (run.kernelkiln, run.build, run.server):
            if is_running(process):
                process.kill()


def test_a_build_that_ends_gives_its_status_and_keeps_its_server(run):
    run.end_build()
    assert run.outcome() == (3, True, [])


def test_it_tidies_up_when_kernelkiln_is_killed_during_the_build(run):
    run.kernelkiln.kill()
    assert run.outcome() == (-signal.SIGKILL, False, [])


def test_it_tidies_up_when_the_build_ends_before_the_kill_shows(run):
    run.kernelkiln.suspend()
    wait_until(lambda: run.kernelkiln.status() == psutil.STATUS_STOPPED)
    run.end_build()
    run.kernelkiln.kill()
    assert run.outcome() == (-signal.SIGKILL, False, [])


def test_a_killed_guard_fails_the_run(run):
    run.guard.kill()
    wait_until(lambda: not is_running(run.kernelkiln))
    run.end_build()
    status, _, left = run.outcome()
    assert (status, left) == (128 + signal.SIGKILL, [])
