"""What is known of toolkits and GPUs without asking one. It is for advice: a toolkit's own answer always wins."""

from kernelkiln.model.arch import RENAMED_IN_13, Target
from kernelkiln.model.version import Version

DEFAULT_TOOLKIT = Version("13.0")
LAST_OF_12 = Version("12.9")
# What a fetch of each release asks for: nvcc's version on conda-forge up to 12.9, and then `cuda-toolkit`'s on PyPI.
EXACT_VERSIONS = {
    "12.0": "12.0.76",
    "12.1": "12.1.105",
    "12.2": "12.2.140",
    "12.3": "12.3.107",
    "12.4": "12.4.131",
    "12.5": "12.5.82",
    "12.6": "12.6.85",
    "12.8": "12.8.93",
    "12.9": "12.9.86",
    "13.0": "13.0.2",
    "13.1": "13.1.1",
    "13.2": "13.2.1",
    "13.3": "13.3.1",
    "13.4": "13.4.2",
    "13.5": "13.5.1",
}
_ADDED_IN = {
    **dict.fromkeys((50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87), "11.4"),
    **dict.fromkeys((89, 90), "11.8"),
    **dict.fromkeys((100, 101, 120), "12.8"),
    **dict.fromkeys((103, 121), "12.9"),
    **dict.fromkeys((88, 110), "13.0"),
    107: "13.4",
}
_SUFFIX_ADDED_IN = {"": "0", "a": "12.0", "f": "12.9"}
# The newest major version of each host compiler that a release accepts, from that release on.
_NEWEST_HOST_COMPILERS = {
    "gcc": {"11.8": 11, "12.0": 12, "12.4": 13, "12.8": 14, "13.0": 15, "13.4": 16},
    "clang": {"11.8": 14, "12.1": 15, "12.4": 17, "12.6": 18, "12.8": 19, "13.0": 20, "13.1": 21, "13.4": 22},
}
# From each glibc on, its math functions clash with the headers of all toolkits before this one.
_FIRST_FOR_GLIBC = {"2.41": "13.0", "2.42": "13.2"}

GPUS = {
    70: ("V100",),
    75: ("T4", "RTX 2060", "RTX 2070", "RTX 2080"),
    80: ("A100", "A30", "A800"),
    86: (
        "A10",
        "A10G",
        "A16",
        "A2",
        "A40",
        "RTX 3060",
        "RTX 3070",
        "RTX 3080",
        "RTX 3090",
        "RTX A4000",
        "RTX A5000",
        "RTX A6000",
    ),
    87: ("Orin",),
    89: ("L40S", "L40", "L4", "L20", "RTX 4060", "RTX 4070", "RTX 4080", "RTX 4090", "RTX 6000 Ada"),
    90: ("H100", "H200", "GH200", "H800", "H20"),
    100: ("B200", "GB200", "B100"),
    103: ("B300", "GB300"),
    107: ("Rubin",),
    110: ("Thor",),
    120: ("RTX 5090", "RTX 5080", "RTX 5070", "RTX 5060", "RTX 5050", "RTX PRO 6000"),
    121: ("GB10", "DGX Spark"),
}
GENERATIONS = {"volta": (70,), "turing": (75,), "ampere": (80, 86), "ada": (89,), "hopper": (90,)}

# As `torch.utils.cpp_extension` reads TORCH_CUDA_ARCH_LIST.
TORCH_NAMES = {
    "kepler+tesla": "3.7",
    "kepler": "3.5+PTX",
    "maxwell+tegra": "5.3",
    "maxwell": "5.0;5.2+PTX",
    "pascal": "6.0;6.1+PTX",
    "volta+tegra": "7.2",
    "volta": "7.0+PTX",
    "turing": "7.5+PTX",
    "ampere+tegra": "8.7",
    "ampere": "8.0;8.6+PTX",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell+tegra": "11.0",
    "blackwell": "10.0;10.3;12.0;12.1+PTX",
    "rubin": "10.7+PTX",
}


def best_target(gpu: int) -> Target:
    """The target that has every instruction of this GPU."""
    return Target(gpu, "a" if gpu >= 90 else "")


def first_toolkit(target: Target) -> Version | None:
    """The oldest toolkit with this target, or None if no known one has it."""
    if target.number not in _ADDED_IN:
        return None
    return max(Version(_ADDED_IN[target.number]), Version(_SUFFIX_ADDED_IN[target.suffix]))


def is_dropped(target: Target, toolkit: Version) -> bool:
    return toolkit >= "13" and target.number < 75


def may_support(toolkit: Version, target: Target) -> bool:
    if toolkit >= "13" and target.number in RENAMED_IN_13:
        return True
    first = first_toolkit(target)
    return first is not None and first <= toolkit and not is_dropped(target, toolkit)


def newest_host_compiler(name: str, toolkit: Version) -> int:
    """The last major version of "gcc" or "clang" that a toolkit accepts."""
    limits = _NEWEST_HOST_COMPILERS[name]
    return max((newest for since, newest in limits.items() if toolkit >= since), default=min(limits.values()))


def first_for_host_compiler(name: str, major: int) -> str | None:
    return next((since for since, newest in _NEWEST_HOST_COMPILERS[name].items() if newest >= major), None)


def first_for_glibc(glibc: Version) -> Version:
    return max((Version(first) for since, first in _FIRST_FOR_GLIBC.items() if glibc >= since), default=Version("0"))
