"""The command under `kernelkiln run`, beside the same command under `env`."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from kernelkiln.run.processes import is_running
from support.projects import wait_until
from support.runs import RUN, both_ways, service_of

# It notes each signal, leaves a server behind as sccache does, and ends with status 3 when told to.
COMMAND = """
import os, pathlib, signal, subprocess, time
def note(number, _):
    with open("signals", "a") as log: log.write(signal.Signals(number).name + " ")
for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "WINCH", "ALRM"):
    signal.signal(signal.Signals["SIG" + name], note)
quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True)
server = subprocess.Popen(["sleep", "600"], **quiet)
pathlib.Path("signals").touch()
pathlib.Path("partial").write_text(f"{os.getpid()} {server.pid}")
os.rename("partial", "pids")
while not os.path.exists("end"):
    time.sleep(0.02)
os._exit(3)
"""


class Run:
    """A `kernelkiln run` whose command has started."""

    def __init__(self, project, temporary):
        self.root, self.temporary = project.root, Path(temporary)
        self.started = project.start(*RUN, "--", sys.executable, "-c", COMMAND, TMPDIR=temporary)
        wait_until((self.root / "pids").exists)
        self.front, self.service = psutil.Process(self.started.pid), service_of(self.started.pid)
        self.command, self.server = (psutil.Process(int(pid)) for pid in (self.root / "pids").read_text().split())

    def signals(self):
        return (self.root / "signals").read_text().split()

    def outcome(self):
        """The exit status, whether the command's server lives, and whether the run's folder is left."""
        (self.root / "end").touch()
        self.output = self.started.communicate()[0]
        assert "Traceback" not in self.output
        wait_until(lambda: not is_running(self.service))
        return self.started.returncode, is_running(self.server), any(self.temporary.glob("*/socket"))


@pytest.fixture
def run(empty):
    with tempfile.TemporaryDirectory() as temporary:
        run = Run(empty, temporary)
        yield run
        for process in (run.front, run.command, run.server):
            with contextlib.suppress(psutil.Error):
                process.kill()


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the process", "to its group"])
def test_each_signal_arrives_once_and_the_command_decides_when_to_end(run, send):
    names = ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGWINCH", "SIGALRM"]
    for sent, name in enumerate(names, 1):
        send(run.front.pid, signal.Signals[name])
        wait_until(lambda sent=sent: len(run.signals()) >= sent)
        # A second copy would follow within this time.
        time.sleep(0.1)
    assert (run.signals(), run.outcome()) == (names, (3, True, False))


def test_a_kill_ends_the_command_as_under_env_and_the_service_tidies_up(run):
    run.front.kill()
    wait_until(lambda: not is_running(run.command))
    assert run.outcome() == (-signal.SIGKILL, True, False)


def test_the_command_outlives_the_service_and_keeps_its_status(run):
    run.service.kill()
    wait_until(lambda: not is_running(run.service))
    assert run.outcome() == (3, True, False)
    assert "the service has ended (Killed); the build goes on without it" in run.output


def test_a_stopped_service_wakes_even_when_nobody_else_is_left(run):
    run.service.suspend()
    run.front.kill()
    assert run.outcome() == (-signal.SIGKILL, True, False)


def test_ctrl_z_and_fg_and_ctrl_c_in_a_terminal(empty):
    ours, theirs = pty.openpty()
    shell = subprocess.Popen(
        ["setsid", "-wc", "bash", "--norc", "-i"], stdin=theirs, stdout=theirs, stderr=theirs, cwd=empty.root,
        env=empty.write({"command.py": COMMAND.replace("server.pid", "os.getppid()").replace('"600"', '"0"')}).environ,
    )  # fmt: skip
    try:
        os.write(ours, f"{' '.join(RUN)} -- {sys.executable} command.py\n".encode())
        wait_until((empty.root / "pids").exists)
        both = [psutil.Process(int(pid)) for pid in (empty.root / "pids").read_text().split()]
        for keys, are_stopped in ((b"\x1a", True), (b"fg; echo $? > status\n", False)):
            os.write(ours, keys)
            wait_until(lambda: all((each.status() == "stopped") == are_stopped for each in both))  # noqa: B023
        os.write(ours, b"\x03")
        wait_until((empty.root / "signals").read_text)
        time.sleep(0.1)
        status = empty.write({"end": ""}).root / "status"
        wait_until(lambda: status.exists() and status.read_text())
        assert ((empty.root / "signals").read_text(), status.read_text()) == ("SIGINT ", "3\n")
    finally:
        os.close(ours)
        os.close(theirs)
        shell.kill()
        shell.wait()


STATE = "grep -E '^Sig(Ign|Blk)' /proc/self/status"
ENVIRONMENT = "env -0 | sort -z | grep -zvE '^(LD_PRELOAD|KERNELKILN_RUN_SOCKET|TORCH_NO_COMPILER_WRAPPER|_)='"


@pytest.mark.parametrize(
    ("before", "command", "after"),
    [
        pytest.param("", STATE, "", id="signals as they were"),
        pytest.param("trap '' HUP INT PIPE XFSZ TERM;", STATE, "", id="ignored signals"),
        pytest.param("env --ignore-signal=CHLD --block-signal=USR1", STATE, "", id="blocked signals"),
        pytest.param("env -u LANG -u LC_ALL -u LC_CTYPE A=$'\\xff'", f'sh -c "{ENVIRONMENT}"', "", id="variables"),
        pytest.param("ulimit -Sn 200; umask 27;", "sh -c 'ulimit -n; umask'", "", id="limits"),
        pytest.param("", "ls /proc/self/fd", "<&- 2>&- 7</dev/null", id="descriptors"),
        pytest.param("echo 'echo $0 $1' > s; chmod +x s;", "./s one", "", id="a script with no first line"),
        pytest.param("", "sh -c 'kill -SEGV $$'", "2>/dev/null", id="a death by signal"),
        pytest.param("touch data;", "./data", "2>/dev/null", id="no program"),
        pytest.param("", "no-such-program", "2>/dev/null", id="not found"),
        pytest.param("mkdir gone; cd gone; rmdir ../gone;", "true", "", id="a folder that is gone"),
    ],
)
def test_the_command_gets_what_it_would_from_env(empty, before, command, after):
    plain, ours = both_ways(empty, f"{before} $RUN {command} {after}; echo status $?", wraps_script=False)
    assert ours.stdout == plain.stdout


def test_a_death_by_signal_is_one(empty):
    assert empty.start(*RUN, "--", "sh", "-c", "kill -USR2 $$").wait() == -signal.SIGUSR2


def test_orphans_are_not_kept(empty):
    script = "(sleep 5 > /dev/null 2>&1 & echo $! > pid); ps -o ppid= -p $(cat pid); kill $(cat pid)"
    plain, ours = both_ways(empty, script)
    assert ours.stdout == plain.stdout


@pytest.mark.parametrize("own", ["asan", "lsan"])
def test_address_sanitizer_starts_whatever_its_options(empty, own):
    code = f'extern "C" const char* __{own}_default_options() {{ return "exitcode=9"; }}\n'
    empty.write({"a.cpp": code + "int main() { int* p = new int; delete p; return *p; }"})
    if "cannot find" in empty.run("g++", "-fsanitize=address", "a.cpp", fails=None):
        pytest.skip("libasan is not installed")
    output = empty.kiln("run", "--", "sh", "-c", "ASAN_OPTIONS=symbolize=0 ./a.out; echo status $?")
    assert ("heap-use-after-free" in output, "status 9" in output) == (True, True)


def test_a_program_with_no_c_library_starts(empty):
    empty.write({"a.c": "void _start(void) { __builtin_trap(); }"}).run("gcc", "-nostdlib", "-pie", "-fPIE", "a.c")
    plain, ours = both_ways(empty, "./a.out; echo $?")
    assert ours.stdout == plain.stdout != b"127\n"


def test_a_program_with_musl_starts(empty, needs):
    needs("musl-gcc")
    empty.write({"a.c": "int main() { return 7; }"}).run("musl-gcc", "a.c")
    assert empty.start(*RUN, "--", "./a.out").wait() == 7


def test_without_a_c_compiler_the_command_still_runs(empty, tmp_path):
    variables = {"PATH": str(tmp_path), "KERNELKILN_TOOLS": str(tmp_path / "tools")}
    with tempfile.TemporaryDirectory() as temporary:
        output = empty.kiln("run", "--", "/bin/echo", "ran", TMPDIR=temporary, **variables)
    assert output == "kernelkiln: the command runs without kernelkiln: there is no gcc on PATH\nran\n"


def test_a_home_that_cannot_be_written_and_a_reader_that_never_reads(empty, toolkit):
    code = "namespace { __global__ void k() {} }\nvoid f() { k<<<1, 1>>>(); }"
    empty.write({"home": "a file, so that root too can make nothing below it", "k.cu": code})
    del empty.environ["KERNELKILN_CACHE"]
    environ = {name: text for name, text in empty.environ.items() if name not in ("XDG_CACHE_HOME", "KERNELKILN_TOOLS")}
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with contextlib.suppress(BlockingIOError):
        while os.write(writing, bytes(4096)):
            continue
    os.set_blocking(writing, True)
    command, environ["HOME"] = [*RUN, "--", toolkit.nvcc, "-w", "-c", "k.cu"], str(empty.root / "home")
    subprocess.run(command, cwd=empty.root, env=environ, stderr=writing, check=True, timeout=120)
    os.close(reading)
    os.close(writing)
    assert b"unit_cu" in (empty.root / "k.o").read_bytes(), "a worker did not compile it"
