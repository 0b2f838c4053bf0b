"""Kills, signals, full disks and too little memory."""

import os
import random
import signal
import sys
import time

import psutil
import pytest

from benchmarks.measure import measure
from kernelkiln.base.quantities import MIB
from support.projects import any_file, manifest, wait_until

MANIFEST = "kernels/fill/kernel.toml"
# A job that keeps dying waits for the user's other builds, and those of other tests would count.
OWN_LEDGER = """
import pathlib
from kernelkiln.schedule import ledger
ledger.default_folder = lambda: pathlib.Path("ledger").absolute()
"""
SCONS_WITH_OWN_LEDGER = OWN_LEDGER + "import SCons.Script; SCons.Script.main()"


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def capped(project, cap_mib, *words):
    """The largest process is killed past the cap, which the build is not told. It sees no other test's build."""
    command = [
        "env",
        "-i",
        *(f"{name}={text}" for name, text in project.environ.items()),
        sys.executable,
        "-c",
        SCONS_WITH_OWN_LEDGER,
    ]
    return measure([*command, *words], project.root, cap_mib * MIB)


@pytest.mark.slow
def test_a_hidden_limit_is_survived(fake):
    fake.behave(fixed_mib=200, each_mib=30, seconds=0.8).write({MANIFEST: manifest(range(12))})
    result = capped(fake, 420, "-j3")
    assert (result.status, len(fake.results())) == (0, 12), result.output
    assert 0 < result.kills < 8
    assert "killed from outside" in result.output


def test_a_stated_budget_gives_no_kill(fake):
    fake.behave(fixed_mib=200, each_mib=3, seconds=0.5).write({MANIFEST: manifest(range(12))})
    result = capped(fake, 600, "-j4", "memory=600M")
    assert (result.status, result.kills, len(fake.results())) == (0, 0, 12), result.output


def test_an_instance_that_cannot_fit_says_how_much_it_needs(fake):
    fake.behave(fixed_mib=300, seconds=5).write({MANIFEST: manifest([1])})
    result = capped(fake, 200)
    assert (fake.root / "ledger").is_dir()
    assert (result.status != 0, result.kills) == (True, 3)
    assert "fill_1 (n=1) of kernels/fill/kernel.toml does not fit into memory" in result.output
    assert "It needs about" in result.output


def test_the_real_compiler_runs_out_under_ulimit(project):
    project.scons("fill_1")
    limited = "import os, resource, sys; resource.setrlimit(resource.RLIMIT_DATA, (90 << 20,) * 2)"
    limited += "; os.execv(sys.argv[1], sys.argv[1:])"
    output = project.python(
        "-c", limited, sys.executable, "-c", SCONS_WITH_OWN_LEDGER, "-j1", "fill_2", fails=True, MALLOC_ARENA_MAX="1"
    )
    assert "does not fit into memory" in output


def test_a_crash_is_reported_as_one(fake):
    output = fake.behave(crashes="fill_3").scons("fuse=4", fails=True)
    assert "fill_3 (n=3) of kernels/fill/kernel.toml crashes the compiler" in output
    assert sum(compile["names"] == ["fill_3"] for compile in fake.compiles()) == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_loses_only_what_is_in_flight(fake, tmp_path, number):
    fake.environ["TMPDIR"] = str(tmp_path)
    build = fake.behave(gated=["fill_3"]).start_scons("fuse=off", "-j1", "cache=off")
    wait_until(lambda: len(fake.compiles()) == 3)
    os.killpg(build.pid, number)
    output = build.communicate()[0]
    assert build.returncode
    assert "Traceback" not in output
    wait_until(lambda: all(is_gone(compile["pid"]) for compile in fake.compiles()), 10)
    assert fake.behave().scons("cache=off").compiled == 2
    assert [*tmp_path.iterdir(), *fake.root.rglob("*.partial"), *fake.root.glob("build/kiln/tmp")] == []


def test_a_killed_build_leaves_no_real_compiler(project, tmp_path):
    project.edit("kernels/fill/fill.cuh", "#pragma once", "#include <cub/cub.cuh>")
    build = project.start_scons(TMPDIR=str(tmp_path))
    family = []

    def compiling():
        family[:] = psutil.Process(build.pid).children(recursive=True)
        return any_file(project.root, "build/kiln/tmp/*/*/*.ii")

    wait_until(compiling)
    build.kill()
    build.communicate()
    wait_until(lambda: all(is_gone(process.pid) for process in family), 10)
    assert family
    assert [*tmp_path.iterdir(), *project.root.rglob("*.ii")] == []


# From the FULL_AFTER-th write on, only half of the data lands. With DIE_AFTER, that write is the process's last act.
FAULTY_SCONSTRUCT = """
import errno, itertools, os, pathlib, shutil, kernelkiln
writes, write_bytes = itertools.count(1), pathlib.Path.write_bytes

def faulty(path, data):
    number = next(writes)
    full, dead = (number >= int(os.environ.get(name, 10**9)) for name in ("FULL_AFTER", "DIE_AFTER"))
    write_bytes(path, data[: len(data) // 2] if full or dead else data)
    if dead:
        os.kill(os.getpid(), 9)
    if full:
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

pathlib.Path.write_bytes = faulty
shutil.copyfile = lambda source, target, **_: faulty(pathlib.Path(target), pathlib.Path(source).read_bytes())
Default(Environment(tools=[kernelkiln.generate]).KernelLibrary())
"""


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_FAULT_SEEDS", 1))))
def test_random_faults_never_change_the_result(fake, seed):
    """Each seed makes 50 builds with a fault, and resumes after every fifth."""
    chance = random.Random(seed)
    fake.write({"SConstruct": OWN_LEDGER + FAULTY_SCONSTRUCT, MANIFEST: manifest(range(6))})
    clean = {}
    for version in range(10):
        fake.write({"kernels/fill/fill.cuh": f"int version_{version % 7}();"})
        if version % 7 not in clean:
            fake.behave().scons("build=clean", "cache=off", "fuse=6")
            clean[version % 7] = fake.results(build="clean")
        for _ in range(5):
            words = [f"-j{chance.randint(1, 3)}", f"fuse={chance.choice(['auto', 1, 2, 3])}"]
            fault = chance.choice(["killed", "full", "FULL_AFTER", "DIE_AFTER", "signal"])
            fake.behave(seed=chance.random(), **{fault: 0.4})
            build = fake.start_scons(*words, **{fault: str(chance.randint(1, 25))})
            if fault == "signal":
                time.sleep(chance.uniform(0.3, 0.8))
                build.kill()
            output = build.communicate()[0]
            assert "Traceback" not in output, output
            if build.returncode == 0:
                assert fake.results() == clean[version % 7], output
            elif fault.lower().startswith("full"):
                assert "the disk is full" in output, output
        fake.behave().scons()
        assert fake.results() == clean[version % 7]
    assert list(fake.root.rglob("*.partial")) == []
