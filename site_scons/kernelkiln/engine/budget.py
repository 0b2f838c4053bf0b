"""The cores and memory that a build plans for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kernelkiln.base.quantities import MIB
from kernelkiln.plan.admission import ADMIT_SHARE, Capacity
from kernelkiln.schedule.limits import Machine, process_limit_bytes
from kernelkiln.settings import DEFAULT_SLOTS, VARIABLES, Settings

if TYPE_CHECKING:
    from kernelkiln.executors.slurm import Cluster

# A compiler's address space is this much larger than what it keeps resident.
ADDRESS_SPACE_RATIO = 1.3
LEAST_BUDGET_BYTES = 64 * MIB


@dataclass(frozen=True)
class Budget:
    """The cores and memory of a build. `memory_bytes` is as users see it, and `capacity` keeps a margin below it."""

    capacity: Capacity
    memory_bytes: int
    memory_origin: str
    cores_origin: str
    cluster: "Cluster | None" = None


def find_budget(settings: Settings, environ: Mapping[str, str], machine: Machine) -> Budget:
    if settings.executor == "slurm":
        from kernelkiln.executors.slurm import find_cluster

        cluster = find_cluster(settings.partition, environ)
        capacity = cluster.capacity(settings.slots)
        slots_origin = settings.origin("slots") if settings.slots else "Slurm"
        return Budget(capacity, capacity.memory_bytes, "Slurm", slots_origin, cluster)

    cores, cores_origin = machine.cores()
    # Images set MAX_JOBS and its like for other machines, so those can only lower the count.
    inherited = settings.origin("jobs") in VARIABLES["jobs"]["also"]
    if settings.jobs and not (inherited and settings.jobs > cores):
        cores, cores_origin = settings.jobs, settings.origin("jobs")

    free = machine.memory()
    memory, memory_origin = max(free.spare_bytes, LEAST_BUDGET_BYTES), f"{free.origin}, less a reserve"
    if settings.memory:
        memory, memory_origin = settings.memory, settings.origin("memory")
    address_space = process_limit_bytes()
    unit_bytes = int(address_space / ADDRESS_SPACE_RATIO) if address_space else None
    slots = (settings.slots or DEFAULT_SLOTS) if settings.farm else 0
    return Budget(Capacity(cores, int(memory * ADMIT_SHARE), unit_bytes, slots), memory, memory_origin, cores_origin)
