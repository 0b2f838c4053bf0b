"""The process that stands between `kernelkiln run` and the build."""

import os
import signal
import subprocess
import sys

import psutil

from kernelkiln.run import guard
from support.projects import wait_until

# The outcome is a race between two threads, so one round proves little.
ROUNDS = 8


def test_it_tidies_up_when_kernelkiln_and_the_build_end_at_the_same_moment(tmp_path):
    for number in range(ROUNDS):
        folder = tmp_path / str(number)
        folder.mkdir()
        lifeline, held = os.pipe()
        words = [sys.executable, guard.__file__, str(lifeline), "1", folder, "cat"]
        with subprocess.Popen(words, pass_fds=[lifeline], stdin=subprocess.PIPE) as started:
            process = psutil.Process(started.pid)
            wait_until(lambda process=process: process.num_threads() == 2)
            (build,) = process.children()
            process.send_signal(signal.SIGSTOP)
            wait_until(lambda process=process: process.status() == psutil.STATUS_STOPPED)
            os.close(held)
            started.stdin.close()
            wait_until(lambda build=build: build.status() == psutil.STATUS_ZOMBIE)
            process.send_signal(signal.SIGCONT)
        os.close(lifeline)
        assert not folder.exists()
