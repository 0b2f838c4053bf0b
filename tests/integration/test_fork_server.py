"""A worker from the fork server behaves as one that is started anew, and nothing depends on the server's life."""

import functools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kernelkiln.executors.process import Worker
from kernelkiln.executors.starting import ForkServer, start_anew
from kernelkiln.model.assignment import Assignment
from support.projects import wait_until

WAITING = "echo $$ > pid.new; mv pid.new pid; while [ ! -e go ]; do sleep 0.02; done"


@pytest.fixture
def server():
    server = ForkServer(os.environ)
    yield server
    server.close()


def run(start, folder, script):
    return Worker().run(Assignment(["sh", "-c", script], str(folder), relay="\n"), start)


def waiting_program(folder):
    wait_until((folder / "pid").exists)
    return psutil.Process(int((folder / "pid").read_text()))


@pytest.mark.parametrize(
    "script",
    ["pwd; echo bad >&2; exit 3", "ls /proc/self/fd; grep -E 'Sig(Blk|Ign)' /proc/self/status", "kill -9 $PPID"],
)
def test_both_ways_give_the_same_status_and_output(server, tmp_path, script):
    assert run(server.start, tmp_path, script) == run(functools.partial(start_anew, os.environ), tmp_path, script)


def test_a_job_ends_and_the_next_starts_after_the_server_is_killed(server, tmp_path):
    with ThreadPoolExecutor() as pool:
        job = pool.submit(run, server.start, tmp_path, f"{WAITING}; exit 3")
        _worker, _parent, process = waiting_program(tmp_path).parents()[:3]
        process.kill()
        (tmp_path / "go").touch()
    assert (job.result(), run(server.start, tmp_path, "echo next")) == ((3, ""), (0, "next\n"))


def test_a_worker_whose_parent_is_killed_counts_as_killed(server, tmp_path):
    with ThreadPoolExecutor() as pool:
        job = pool.submit(run, server.start, tmp_path, WAITING)
        waiting_program(tmp_path).parents()[1].kill()
        (tmp_path / "go").touch()
    assert job.result()[0] == -signal.SIGKILL
