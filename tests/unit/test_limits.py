import os

import pytest

from kernelkiln.base.errors import KilnError
from kernelkiln.base.quantities import GIB, MIB
from kernelkiln.executors.slurm import Node, SlurmExecutor, parse_sinfo
from kernelkiln.model.plan import Demand
from kernelkiln.schedule.ledger import Ledger, Others
from kernelkiln.schedule.limits import Machine
from support.projects import write_tree

HOST = {"proc/meminfo": f"MemTotal: {256 * MIB} kB\nMemAvailable: {200 * MIB} kB\nSwapFree: {900 * MIB} kB\n"}
V2 = {"proc/self/cgroup": "0::/pod/job\n", "proc/self/mountinfo": "1 0 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    return lambda files: Machine(write_tree(tmp_path, HOST | files))


def test_swap_is_not_memory_and_a_reserve_stays_free(machine):
    assert machine({}).memory().spare_bytes == 192 * GIB


def test_the_tightest_limit_up_a_v2_tree_counts(machine):
    limited = {
        "sys/fs/cgroup/pod/job/memory.max": "max\n",
        "sys/fs/cgroup/pod/job/cpu.max": "max 100000\n",
        "sys/fs/cgroup/pod/memory.max": f"{16 * GIB}\n",
        "sys/fs/cgroup/pod/memory.current": f"{10 * GIB}\n",
        "sys/fs/cgroup/pod/memory.stat": f"anon {4 * GIB}\ninactive_file {5 * GIB}\nactive_file {GIB}\n",
        "sys/fs/cgroup/pod/cpu.max": "350000 100000\n",
    }
    found = machine(V2 | limited)
    assert (found.memory().free_bytes, found.memory().spare_bytes) == (12 * GIB, 11 * GIB)
    assert found.cores() == (4, "the cgroup's CPU quota")


def test_a_v1_container_sees_its_own_group_as_the_root(machine):
    mounts = "".join(
        f"1 0 0:1 /docker/x /sys/fs/cgroup/{name} rw - cgroup cgroup rw,{name}\n"
        for name in ("memory", "cpu,cpuacct", "pids")
    )
    found = machine(
        {
            "proc/self/cgroup": "4:memory:/docker/x\n3:cpu,cpuacct:/docker/x\n2:pids:/docker/x\n",
            "proc/self/mountinfo": mounts,
            "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{8 * GIB}\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{3 * GIB}\n",
            "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {2 * GIB}\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            "sys/fs/cgroup/pids/pids.max": "50\n",
            "sys/fs/cgroup/pids/pids.current": "10\n",
        }
    )
    assert found.memory().free_bytes == 7 * GIB
    assert found.cores() == (5, "the cgroup's process limit")


def test_builds_see_each_others_promises_while_they_live(tmp_path):
    first, second = Ledger(tmp_path), Ledger(tmp_path)
    (tmp_path / "of-a-dead-build").write_text("999 9")
    first.publish(3 * GIB, 2)
    with second.admitting() as others:
        assert others == Others(3 * GIB, 2)
    first.close()
    with second.admitting() as others:
        assert others == Others()
    second.close()
    assert list(tmp_path.iterdir()) == []


def test_a_build_that_is_stopped_in_its_turn_holds_nobody_up(tmp_path):
    stopped, other = Ledger(tmp_path), Ledger(tmp_path)
    stopped.publish(3 * GIB, 2)
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    with stopped.admitting(), other.admitting() as others:
        assert others == Others()
    stopped.close()
    other.close()


SINFO = "cpu*|32|64000|idle|2:00:00\ncpu*|32|64000|down*|2:00:00\nbig|64|512000|mix|infinite\n"


def test_a_partition_or_an_allocation_gives_the_slots():
    assert parse_sinfo(SINFO, None, {}).nodes == (Node(32, 64000 * MIB),)
    held = {"SLURM_JOB_PARTITION": "big", "SLURM_JOB_CPUS_PER_NODE": "4(x2),2", "SLURM_MEM_PER_CPU": "1000"}
    assert parse_sinfo(SINFO, None, held).nodes == (Node(4, 4000 * MIB), Node(4, 4000 * MIB), Node(2, 2000 * MIB))
    with pytest.raises(KilnError, match="did you mean 'big'"):
        parse_sinfo(SINFO, "bigg", {})


def test_a_job_asks_for_its_prediction_within_the_partitions_limits():
    executor = SlurmExecutor(parse_sinfo(SINFO, None, {}), "cpu", "my team", {})
    assert {"--mem=4775M", "--time=9", "--partition=cpu", "--account=my team"} <= set(
        executor.command(Demand(60, 4 * GIB), 0)
    )
    assert {"--mem=64000M", "--time=120"} <= set(executor.command(Demand(9000, 100 * GIB), 1))
