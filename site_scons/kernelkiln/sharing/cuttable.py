"""The flags under which a unit's result can be cut, or kernels deferred or divided, and the cut's own."""

import itertools
import re
from collections.abc import Sequence

from kernelkiln.compilers.arguments import Flag
from kernelkiln.compilers.gcc.effects import CHANGES_ONLY_CODE, OWN_SECTIONS
from kernelkiln.compilers.nvcc import flags

# These leave device code to a later link, or list a whole translation unit's in debug information or by name.
_NVCC_FLAGS_AGAINST = (
    *("-G", "-dlto", "-lto", "-gen-opt-lto", "-ewp", "-e", "-keep-device-functions", "-astoolspatch", "-reloc-ptx"),
    *("-sanitize", "-fdevice-sanitize", "-hls", "-aug-hls", "-r", "-enable-tile", "-tile-only", "-tile-preview"),
)
# A unit has these warnings wherever one of its files has them. Others depend on what else is used or inlined.
_ALWAYS_GIVEN = (
    r"(?:format-security|return-type|non-virtual-dtor|range-loop-construct|bool-operation|missing-field-initializers"
    r"|implicit-function-declaration|reorder|switch|vla|narrowing|sign-compare|deprecated-declarations"
    r"|cross-execution-space-call|default-stream-launch|missing-launch-bounds|ext-lambda-captures-this)"
)
_PROMOTING_HOST_FLAG = re.compile(rf"-Werror(?!={_ALWAYS_GIVEN}$)")
_PROMOTING_PRAGMA = re.compile(rf'#pragma +(?:\w+ +diagnostic +error +(?!"-W{_ALWAYS_GIVEN}")|(?:nv_)?diag_error\b).*')
PROMOTING_FRONT_END_FLAG = re.compile(r"diag_error|promote_warnings")
# Each object has the debug information of its whole unit, which stays within this many times a file's.
MOST_MEMBERS_WITH_DEBUG_INFORMATION = 8


def promoting_pragma(text: str) -> str:
    """The first in a preprocessed text that makes an error of a warning which a unit may lack, or ""."""
    found = _PROMOTING_PRAGMA.search(text)
    return found[0].strip()[:80] if found else ""


def _promotes_warnings(flag: Flag) -> bool:
    value = flag.value or ""
    if flag.name == "-Werror":
        return not all(re.fullmatch(_ALWAYS_GIVEN, kind) for kind in value.split(","))
    is_for_front_end = flag.name in ("-Xcudafe", "-Xcicc")
    return flag.name == "-diag-error" or (is_for_front_end and bool(PROMOTING_FRONT_END_FLAG.search(value)))


def why_not_cut(flag: str) -> str:
    """For a result of `flag_against_cutting`."""
    if "error" in flag or PROMOTING_FRONT_END_FLAG.search(flag):
        return "fusing could hide a warning that should fail the build"
    return "with this flag, fused code cannot be split into one object for each file"


def flag_against_cutting(parsed: Sequence[Flag], host_words: Sequence[str]) -> str:
    """The first flag under which a unit could not be cut, or "". `host_words` are what the host compiler gets."""
    for flag in parsed:
        is_for_link = flag.name == "-dc" or (flag.name in flags.TARGET_FLAGS and "lto_" in (flag.value or ""))
        if is_for_link or flag.name in _NVCC_FLAGS_AGAINST or _promotes_warnings(flag):
            return " ".join(flag.words)
    if flags.last_value(parsed, "-rdc") == "true":
        return "-rdc=true"
    against = (word for word in host_words if not CHANGES_ONLY_CODE.fullmatch(word) or _PROMOTING_HOST_FLAG.match(word))
    return next(against, "")


def has_plain_device_steps(parsed: Sequence[Flag]) -> bool:
    """Whether cicc writes only PTX and a stub, and they spell the module id as text."""
    is_for_lto = any("lto_" in value for value in flags.values(parsed, *flags.TARGET_FLAGS))
    return not is_for_lto and not any(flag.name in _NVCC_FLAGS_AGAINST for flag in parsed)


def _flag_against_switches(parsed: Sequence[Flag]) -> str:
    """The switches on kernels' bodies are C++14, and what they have done is read from the PTX."""
    own = (" ".join(flag.words) for flag in parsed if not has_plain_device_steps([flag]))
    old = (f"-std={value}" for value in flags.values(parsed, "-std")[-1:] if value in ("c++03", "c++11"))
    return next(itertools.chain(own, old), "")


def why_not_divided(parsed: Sequence[Flag]) -> str:
    """Empty if cicc's work can be divided by kernel."""
    flag = _flag_against_switches(parsed) or next((flag.name for flag in parsed if flag.name == "-opt-info"), "")
    return flag and f"there are no pieces under {flag}"


def why_not_deferred(parsed: Sequence[Flag], host_words: Sequence[str]) -> str:
    """Empty if the kernels can be left for their first use."""
    if flags.is_relocatable(parsed):
        return "relocatable device code is linked with other files'"
    for_host = (word for word in host_words if not CHANGES_ONLY_CODE.fullmatch(word))
    flag = _flag_against_switches(parsed) or next(for_host, "")
    return flag and f"kernels cannot be deferred under {flag}"


def cut_flags(gcc_version: int | None) -> list[str]:
    """For the host compile of a fused unit. `gcc_version` is None for clang."""
    if gcc_version is None:
        return list(OWN_SECTIONS)
    return [
        *OWN_SECTIONS,
        # Without optimisation, all strings would lie in one section.
        "-fmerge-constants",
        # Two members' functions stay two, even where their code is the same.
        "-fno-ipa-icf",
        # No function is specialised for a constant because several members pass it.
        "-fno-ipa-cp-clone",
        # Every variable stays, even an empty one, and so shows whose the start-up code is.
        "-fno-toplevel-reorder",
        # The labels in the pool of constants tell its entries apart.
        "-Wa,-L",
    ]
