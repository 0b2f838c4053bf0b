import os
import signal
import sys

import pytest

from support.cluster import PROGRAMS, running_cluster
from support.projects import manifest, wait_until


@pytest.fixture(scope="module")
def slurm(needs):
    needs(*PROGRAMS)
    if os.getuid():
        pytest.skip("slurmd needs root")
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def remote(fake, slurm):
    slurm.wait_until_idle()
    fake.environ |= slurm.environ | {"KERNELKILN_EXECUTOR": "slurm"}
    return fake


def test_both_nodes_give_the_sass_of_a_local_build(project, slurm, cuobjdump):
    assert "2 jobs at once (from Slurm)" in project.scons("executor=slurm", "cache=off", **slurm.environ)
    jobs = project.json("report")["jobs"]
    assert {job["host"] for job in jobs} == {"n1", "n2"}
    assert all(job["peak_bytes"] > 80 * 2**20 for job in jobs)
    project.scons("build=local", "cache=off", "fuse=4")
    assert cuobjdump.sass(project.library()) == cuobjdump.sass(project.library(build="local"))


def test_a_job_killed_for_memory_is_retried_larger(remote):
    output = remote.behave(fixed_mib=450, seconds=3).write({"kernels/fill/kernel.toml": manifest([1])}).scons()
    assert "retrying with more memory" in output
    assert list(remote.results()) == ["fill_1"]


def test_a_node_that_goes_down_loses_no_work(remote, slurm):
    build = remote.behave(gated=["fill_1", "fill_3"]).start_scons("fuse=2")
    wait_until(lambda: len(remote.compiles()) == 2)
    slurm.ask("scontrol", "update", "nodename=n2", "state=down", "reason=test")
    wait_until(lambda: "n2" not in slurm.ask("squeue", "-h", "-t", "running", "-o", "%N"))
    wait_until(lambda: "PD" in slurm.ask("squeue", "-h", "-o", "%t"))
    remote.write({"gate": ""})
    output = build.communicate()[0]
    slurm.ask("scontrol", "update", "nodename=n2", "state=resume")
    assert (build.returncode, "was lost; resubmitting it" in output, len(remote.results())) == (0, True, 4), output
    assert remote.compiles()[-1]["node"] == "n1"


def test_ctrl_c_cancels_our_jobs_and_no_others(remote, slurm):
    other = slurm.ask(
        "sbatch", "--parsable", "--mem=10M", "--output=/dev/null", "--job-name=kernelkiln", "--wrap=sleep 300"
    ).strip()
    try:
        build = remote.behave(gated=["fill_1", "fill_3"]).start_scons("fuse=2")
        wait_until(lambda: remote.compiles() and len(slurm.ask("squeue", "-h").splitlines()) == 3)
        os.killpg(build.pid, signal.SIGINT)
        build.communicate()
        wait_until(lambda: slurm.ask("squeue", "-h", "-o", "%i").split() == [other], 30)
    finally:
        slurm.ask("scancel", other)


def test_inside_an_allocation_units_are_steps(remote):
    output = remote.behave(seconds=1).run("salloc", "--nodes=2", "--mem=1000M", sys.executable, "-m", "SCons", "fuse=2")
    assert output.compiled == 4
    assert {compile["node"] for compile in remote.compiles()} == {"n1", "n2"}


def test_a_wrong_partition_fails_at_once(remote):
    assert "no partition 'gpu'; the choices are p" in remote.scons("partition=gpu", fails=True)


@pytest.mark.slow
@pytest.mark.parametrize("holder", ["salloc", "srun"])
def test_steps_run_side_by_side_inside_a_step_and_beside_a_gpu(fake, slurm, holder):
    fake.behave(seconds=4, steps=str(fake.root / "steps"))
    with running_cluster("CPUs=4 RealMemory=8000 Gres=gpu:1") as cluster:
        holding = [holder, "--nodes=1", "--ntasks=1", "--cpus-per-task=4", "--mem=6000M", "--gres=gpu:1"]
        output = fake.run(*holding, sys.executable, "-m", "SCons", "executor=slurm", "fuse=off", **cluster.environ)
    assert output.compiled == 4
    steps = sorted(tuple(map(float, line.split())) for line in (fake.root / "steps").read_text().splitlines())
    assert [step for _, step in steps[:4]] == [1] * 4


def test_a_run_serves_nvcc_on_the_cluster_and_gives_host_compiles_their_turn_here(empty, slurm, toolkit):
    slurm.wait_until_idle()
    script = f"{toolkit.nvcc} -c k.cu -MMD & g++ -c x.cpp; wait"
    empty.write({"k.cu": "__global__ void k() {}", "x.cpp": "int x;"})
    output = empty.kiln("run", "executor=slurm", "--", "sh", "-c", script, **slurm.environ)
    assert "compiled 1 file in 1 unit (0 fused), ran 1 other compile" in output
    assert [job["host"] in ("n1", "n2") for job in empty.json("report")["jobs"]] == [True]
    assert {path.name for path in empty.root.glob("*.[od]")} == {"k.o", "k.d", "x.o"}
