"""What this process may really use: the machine, narrowed by every cgroup above it and by its own limits."""

import math
import os
import re
import resource
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.base.quantities import GIB, MIB

PROCESSES_PER_JOB = 8
_UNLIMITED = 2**60
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")


def _read(path: Path) -> str:
    try:
        with open(path, "rb", buffering=0) as stream:
            return stream.read().decode(errors="replace")
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdecimal() and int(text) < _UNLIMITED else None


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^([\w()]+):? +(\d+)", _read(path), re.MULTILINE)}


@dataclass(frozen=True)
class Memory:
    """Swap is never counted. Page cache that the kernel can drop counts as free."""

    total_bytes: int
    free_bytes: int
    origin: str

    @property
    def reserve_bytes(self) -> int:
        """What is left to the rest of the machine, so that it stays responsive."""
        return min(max(self.total_bytes // 16, 256 * MIB), 8 * GIB, self.total_bytes // 4)

    @property
    def spare_bytes(self) -> int:
        return self.free_bytes - self.reserve_bytes


class Machine:
    """`root` is where `proc` and the cgroup mounts are looked for."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._limit_files = {
            folder: [folder / name for name in _MEMORY_LIMITS if os.path.exists(folder / name)]
            for folder in self._groups("memory")
        }

    def _groups(self, controller: str) -> list[Path]:
        """This process's cgroup and its ancestors, in version 1 and version 2."""
        places = {}
        for line in _read(self._root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                places["cgroup" if controllers else "cgroup2"] = path
        folders = []
        for line in _read(self._root / "proc/self/mountinfo").splitlines():
            mount, _, source = (part.split() for part in line.partition(" - "))
            kind = source[0] if source else ""
            if kind not in places or (kind == "cgroup" and controller not in source[-1].split(",")):
                continue
            top = self._root / mount[4].replace("\\040", " ").lstrip("/")
            # Inside a container the mount's root is the container's own cgroup.
            inside = Path(os.path.relpath(places[kind], mount[3]))
            parts = () if ".." in inside.parts else inside.parts
            folders += [top.joinpath(*parts[:depth]) for depth in range(len(parts), -1, -1)]
        return folders

    def memory(self) -> Memory:
        info = _table(self._root / "proc/meminfo")
        free_kib = info.get("MemAvailable", info.get("MemFree", 0) + info.get("Cached", 0))
        levels = [Memory(info.get("MemTotal", 0) * 1024, free_kib * 1024, "free memory")]
        for folder, files in self._limit_files.items():
            limit = min(filter(None, map(_number, files)), default=None)
            if limit is None:
                continue
            used = _number(folder / "memory.current") or _number(folder / "memory.usage_in_bytes") or 0
            stat = _table(folder / "memory.stat")
            cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("inactive_file", "active_file"))
            levels.append(Memory(limit, limit - max(used - cache, 0), "the cgroup's limit"))
        return min(levels, key=lambda level: level.spare_bytes)

    def cores(self) -> tuple[int, str]:
        """How many compiles can make progress at once, and what sets that."""
        bounds = [(len(os.sched_getaffinity(0)), "the usable cores")]
        for folder in self._groups("cpu"):
            words = _read(folder / "cpu.max").split()
            words = words or [_read(folder / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")]
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                bounds.append((math.ceil(int(words[0]) / int(words[1])), "the cgroup's CPU quota"))
        for folder in self._groups("pids"):
            if (limit := _number(folder / "pids.max")) is not None:
                room = limit - (_number(folder / "pids.current") or 0)
                bounds.append((max(room // PROCESSES_PER_JOB, 1), "the cgroup's process limit"))
        return min(bounds, key=lambda bound: bound[0])


def process_limit_bytes() -> int | None:
    """`ulimit -v` or `-d`. Each process has its own, so it bounds a unit and not the build."""
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min((limit for limit in limits if limit != resource.RLIM_INFINITY), default=None)
