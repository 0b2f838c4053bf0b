"""Targets, what code needs of them, and the GPUs they run on."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from kernelkiln.base.errors import KilnError
from kernelkiln.model.version import PATTERN, Version

# A Tegra chip shares its major number with other GPUs, but its cubins run on no other. It runs theirs only if they
# come from this toolkit or a later one, and with None never. PyTorch's DEVICE_REQUIREMENT tables say the same.
_TEGRA = {53: None, 62: None, 72: None, 87: "13.2", 101: None, 110: None}
# Thor is one chip with two numbers.
RENAMED_IN_13 = {101: 110}
# For tables by compute capability. The last stands for all later ones too.
GPU_NUMBERS = range(256)
FIRST_WITH_SUFFIX = {"": 0, "a": 90, "f": 100}


@dataclass(frozen=True, order=True)
class Target:
    """An architecture to compile for, as a cubin, as PTX or as both."""

    number: int
    suffix: str = ""
    cubin: bool = True
    ptx: bool = False

    def __post_init__(self) -> None:
        if self.number < FIRST_WITH_SUFFIX[self.suffix]:
            rule = "only 9.0 and newer have an a form" if self.suffix == "a" else "f starts at 10.0"
            fix = "sm_90a" if self.number == 90 else f"sm_{self.number}"
            raise KilnError(f"there is no {self.sm}: {rule}; write {fix}")

    @property
    def sm(self) -> str:
        return f"sm_{self.number}{self.suffix}"

    @property
    def name(self) -> str:
        """The architecture's name in files and messages."""
        return self.sm if self.cubin else f"compute_{self.number}{self.suffix}"

    def __str__(self) -> str:
        return self.name + ("+PTX" if self.cubin and self.ptx else "")

    def gencode(self, for_lto: bool = False) -> list[str]:
        """With `for_lto`, code that the device link optimises and compiles stands in for the cubin."""
        # `-arch=sm_120a` would also make plain PTX, which fails on the instructions that need the suffix.
        virtual = f"compute_{self.number}{self.suffix}"
        real = f"lto_{self.number}{self.suffix}" if for_lto else self.sm
        codes = [code for code, wanted in ((real, self.cubin), (virtual, self.ptx)) if wanted]
        return [word for code in codes for word in ("-gencode", f"arch={virtual},code={code}")]

    def fit(self, gpu: int, cuda: str = "") -> str | None:
        """How this runs on a GPU of that compute capability: "cubin", "ptx", or None if it does not.

        `cuda` is the version of the toolkit that compiled it. Without it, the answer holds for every toolkit.
        """
        native = is_same_chip(self.number, gpu) or (self.suffix != "a" and _runs_older_cubin(gpu, self.number, cuda))
        if native and self.cubin:
            return "cubin"
        return "ptx" if self.ptx and (native or (not self.suffix and gpu > self.number)) else None

    def meets(self, need: "Target") -> bool:
        if need.suffix == "a":
            return self.suffix == "a" and is_same_chip(self.number, need.number)
        if need.suffix == "f":
            return bool(self.suffix) and need.fit(self.number) is not None
        return self.number >= need.number or is_same_chip(self.number, need.number)


def is_same_chip(first: int, second: int) -> bool:
    return RENAMED_IN_13.get(first, first) == RENAMED_IN_13.get(second, second)


def depends_on_toolkit(gpu: int) -> bool:
    """Whether `Target.fit` needs a toolkit's version to tell all that runs on this GPU."""
    return bool(_TEGRA.get(gpu))


def _runs_older_cubin(gpu: int, number: int, cuda: str) -> bool:
    if number in _TEGRA or number // 10 != gpu // 10 or number > gpu:
        return False
    return gpu not in _TEGRA or bool(_TEGRA[gpu] and PATTERN.fullmatch(cuda) and Version(cuda) >= _TEGRA[gpu])


def named(name: str) -> Target:
    """The inverse of `str(target)`."""
    match = re.fullmatch(r"(sm|compute)_(\d{2,3})([af]?)(\+PTX)?", name)
    if not match:
        raise KilnError(f"'{name}' is not an architecture; write one like sm_90a")
    cubin = match[1] == "sm"
    return Target(int(match[2]), match[3], cubin, bool(match[4]) or not cubin)


def merge(targets: Iterable[Target]) -> tuple[Target, ...]:
    """Sorted, with one entry for each architecture."""
    merged: dict[str, Target] = {}
    for target in targets:
        other = merged.get(target.sm, target)
        merged[target.sm] = replace(target, cubin=target.cubin or other.cubin, ptx=target.ptx or other.ptx)
    return tuple(sorted(merged.values()))


def adapt(target: Target, needs: Collection[Target], supported: Collection[str]) -> Target | None:
    """The target that code with these needs is compiled for: itself, itself with a suffix, or None."""
    if not needs or any(target.meets(need) for need in needs):
        return target
    if target.suffix:
        return None
    for suffix in "fa":
        if target.number >= FIRST_WITH_SUFFIX[suffix]:
            suffixed = replace(target, suffix=suffix)
            if suffixed.sm in supported and any(suffixed.meets(need) for need in needs):
                return suffixed
    return None


def best_for(gpu: int, targets: Collection[Target], cuda: str = "") -> Target | None:
    """The one that the driver takes: a cubin before PTX, then the newest, and then the one with most instructions."""

    def rank(target: Target) -> tuple[bool, int, int]:
        return target.fit(gpu, cuda) == "cubin", target.number, ("", "f", "a").index(target.suffix)

    return max((target for target in targets if target.fit(gpu, cuda)), key=rank, default=None)
