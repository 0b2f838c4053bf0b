"""The flags under which a unit's result can be cut, and those that the cut adds."""

from collections.abc import Sequence

from kernelkiln.compilers.arguments import Flag
from kernelkiln.compilers.gcc.effects import CHANGES_ONLY_CODE
from kernelkiln.compilers.nvcc import flags

# These leave device code to a later link, or list a whole translation unit's in debug information or by name.
_NVCC_FLAGS_AGAINST = (
    *("-G", "-dlto", "-lto", "-gen-opt-lto", "-ewp", "-e", "-keep-device-functions", "-astoolspatch", "-reloc-ptx"),
    *("-sanitize", "-fdevice-sanitize", "-hls", "-aug-hls", "-r", "-enable-tile", "-tile-only", "-tile-preview"),
)
# Each object has the debug information of its whole unit, which stays within this many times a file's.
MOST_MEMBERS_WITH_DEBUG_INFORMATION = 8


def flag_against_cutting(parsed: Sequence[Flag], host_words: Sequence[str]) -> str:
    """The first flag under which a unit could not be cut, or "". `host_words` are what the host compiler gets."""
    for flag in parsed:
        is_for_link = flag.name == "-dc" or (flag.name in flags.TARGET_FLAGS and "lto_" in (flag.value or ""))
        if is_for_link or flag.name in _NVCC_FLAGS_AGAINST:
            return " ".join(flag.words)
    if flags.last_value(parsed, "-rdc") == "true":
        return "-rdc=true"
    return next((word for word in host_words if not CHANGES_ONLY_CODE.fullmatch(word)), "")


def has_plain_device_steps(parsed: Sequence[Flag]) -> bool:
    """Whether cicc writes only PTX and a stub, and they spell the module id as text."""
    is_for_lto = any("lto_" in value for value in flags.values(parsed, *flags.TARGET_FLAGS))
    return not is_for_lto and not any(flag.name in _NVCC_FLAGS_AGAINST for flag in parsed)


def cut_flags(gcc_version: int | None) -> list[str]:
    """For the host compile of a fused unit. `gcc_version` is None for clang."""
    own_sections = ["-ffunction-sections", "-fdata-sections"]
    if gcc_version is None:
        return own_sections
    return [
        *own_sections,
        # Without optimisation, all strings would lie in one section.
        "-fmerge-constants",
        # Two members' functions stay two, even where their code is the same.
        "-fno-ipa-icf",
        # A variable that start-up code only writes stays, and so shows whose that code is.
        *(["-fno-ipa-reference-addressable"] if gcc_version >= 9 else []),
        # The labels in the pool of constants tell its entries apart.
        "-Wa,-L",
    ]
