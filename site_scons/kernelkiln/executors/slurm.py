"""Compiles as Slurm jobs, or as steps of an allocation that is already held.

Each compile is one blocking `srun`, so the controller is never polled, and ending that process cancels that job alone.
"""

import functools
import math
import re
import shutil
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass

from kernelkiln.base.errors import KilnError, suggest
from kernelkiln.base.quantities import MIB
from kernelkiln.base.tools import tool_output
from kernelkiln.executors.process import Worker, attempt_in, encode
from kernelkiln.executors.starting import WORKER_COMMAND, start_anew
from kernelkiln.model.assignment import Assignment, Way
from kernelkiln.model.outcome import Attempt, Ending
from kernelkiln.model.plan import Demand
from kernelkiln.plan.admission import Capacity

DEFAULT_MAX_SLOTS = 256
# Slurm kills at the very figure that was asked for.
MEMORY_MARGIN = 1.15
# Under small headers, a fused unit's front end forks for each member, and Slurm counts their shared pages twice.
FORKED_FRONT_END_BYTES = 256 * MIB
SUBMISSIONS_PER_SECOND = 20
# An allocation's or a step's own figures would otherwise become each of our steps'.
_INHERITED = (
    *("SLURM_MEM_PER_", "SLURM_CPUS_PER_", "SRUN_CPUS_PER_", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_CPU_BIND"),
    *("SLURM_GPUS", "SLURM_GPU_", "SLURM_GRES", "SLURM_TRES_", "SLURM_PTY_", "SLURM_DISTRIBUTION"),
)
_OUT_OF_MEMORY = re.compile(r"Exceeded (?:job|step) memory limit|exceeded memory limit|oom.kill|Out Of Memory", re.I)
_REFUSED = re.compile(
    r"Invalid (?:partition|account|qos|generic)|specification can ?not be satisfied|configuration is not available"
    r"|violates accounting|time limit is invalid|Access/permission denied|unrecognized option|execve\(\)"
    r"|can't open file"
    r"|More processors requested|Memory required by task is not available|FileNotFoundError",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Node:
    """What one machine of a cluster offers."""

    cpus: int
    memory_bytes: int


@dataclass(frozen=True)
class Cluster:
    """The nodes that a build may use, and the longest that a job may ask for."""

    nodes: tuple[Node, ...]
    max_minutes: int | None = None

    def capacity(self, slots: int | None) -> Capacity:
        cores = slots or min(sum(node.cpus for node in self.nodes), DEFAULT_MAX_SLOTS)
        largest = max(node.memory_bytes for node in self.nodes)
        total = sum(node.memory_bytes for node in self.nodes)
        return Capacity(cores, int(total / MEMORY_MARGIN), int(largest / MEMORY_MARGIN))


def _minutes(limit: str) -> int | None:
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d\d", limit)
    return int(match[1] or 0) * 1440 + int(match[2] or 0) * 60 + int(match[3]) if match else None


def parse_sinfo(text: str, partition: str | None, environ: Mapping[str, str]) -> Cluster:
    """Rows of `sinfo --Node --format='%P|%c|%m|%t|%l'`. An allocation narrows them to what it holds."""
    rows = [line.split("|") for line in text.splitlines() if line.count("|") == 4]
    names = dict.fromkeys(row[0].rstrip("*") for row in rows)
    partition = environ.get("SLURM_JOB_PARTITION") or partition
    if partition and not set(partition.split(",")) <= set(names):
        raise KilnError(f"Slurm has no partition '{partition}'{suggest(partition, names)}")
    if rows and not partition and not any("*" in row[0] for row in rows):
        raise KilnError(f"this Slurm cluster has no default partition; name one of {', '.join(names)} with partition=")
    rows = [row for row in rows if (row[0].rstrip("*") in partition.split(",") if partition else "*" in row[0])]
    rows = [row for row in rows if not re.match("down|drain|drng|fail|inval|maint", row[3])]
    if not rows:
        raise KilnError("the Slurm partition has no node that is up; check `sinfo`, or name another with partition=")
    nodes = [Node(int(row[1].rstrip("+")), int(row[2].rstrip("+")) * MIB) for row in rows]
    if held := re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_JOB_CPUS_PER_NODE", "")):
        per_node, per_cpu = (int(environ.get(f"SLURM_MEM_PER_{name}") or 0) * MIB for name in ("NODE", "CPU"))
        whole = min(node.memory_bytes for node in nodes)
        cpus = [int(number) for number, times in held for _ in range(int(times or 1))]
        nodes = [Node(number, per_node or per_cpu * number or whole) for number in cpus]
    return Cluster(tuple(nodes), _minutes(rows[0][4].strip()))


def find_cluster(partition: str | None, environ: Mapping[str, str]) -> Cluster:
    if not all(shutil.which(name, path=environ.get("PATH")) for name in ("srun", "sinfo")):
        raise KilnError("executor=slurm needs srun and sinfo on PATH; run on a login node, or use executor=local")
    listing = tool_output(["sinfo", "--Node", "--noheader", "--format=%P|%c|%m|%t|%l"], environ)
    return parse_sinfo(listing, partition, environ)


class SlurmExecutor:
    """Runs each compile through `srun`."""

    isolated = True

    def __init__(self, cluster: Cluster, partition: str | None, account: str | None, environ: Mapping[str, str]):
        self._cluster = cluster
        self._environ = {name: value for name, value in environ.items() if not name.startswith(_INHERITED)}
        self._placement = [
            f"--{key}={value}" for key, value in (("partition", partition), ("account", account)) if value
        ]
        if "SLURM_JOB_ID" in environ:
            # A step would otherwise take the allocation's GPUs, and the next would wait for them.
            self._placement = ["--exact", "--gres=none"]
            if "SLURM_STEP_ID" in environ:
                # The step that we run in, such as `srun --pty bash`, holds the allocation's cores already.
                self._placement.append("--overlap")
        self._next_submission = 0.0

    def command(self, demand: Demand, resubmissions: int, is_fused: bool = False) -> list[str]:
        largest = max(node.memory_bytes for node in self._cluster.nodes)
        wanted_bytes = demand.peak_bytes * MEMORY_MARGIN + 64 * MIB + FORKED_FRONT_END_BYTES * is_fused
        memory_mib = math.ceil(min(wanted_bytes, largest) / MIB)
        minutes = math.ceil(5 + demand.seconds * 4 / 60) * 2**resubmissions
        return [
            *("srun", "--nodes=1", "--ntasks=1", "--job-name=kernelkiln", "--export=ALL", "--quiet"),
            f"--cpus-per-task={demand.cores}",
            f"--mem={memory_mib}M",
            f"--time={min(minutes, self._cluster.max_minutes or minutes)}",
            *self._placement,
            *WORKER_COMMAND,
        ]

    def close(self) -> None:
        """Nothing outlives a job."""

    def run(self, worker: Worker, assignment: Assignment, demand: Demand, resubmissions: int) -> Attempt:
        now = time.monotonic()
        self._next_submission = turn = max(now, self._next_submission + 1 / SUBMISSIONS_PER_SECOND)
        time.sleep(turn - now + resubmissions)
        remote = assignment._replace(sample_with=[path for path in sys.path if path])
        command = self.command(demand, resubmissions, is_fused=assignment.way is Way.FUSED)
        relay = Assignment(command, assignment.cwd, relay=encode(remote))
        _, output = worker.run(relay, functools.partial(start_anew, self._environ))
        attempt = attempt_in(output)
        if worker.stopped and not (attempt and attempt.ending is Ending.COMPILED):
            return Attempt(Ending.STOPPED)
        if attempt and attempt.ending is not Ending.KILLED:
            return attempt
        if _OUT_OF_MEMORY.search(output) or (attempt and "CANCELLED" not in output):
            return attempt or Attempt(Ending.KILLED, output)
        return Attempt(Ending.EXECUTOR_FAILED if _REFUSED.search(output) else Ending.LOST, output)
