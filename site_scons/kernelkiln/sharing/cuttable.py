"""The flags under which a unit's result can be cut, and those that the cut adds."""

import re
from collections.abc import Sequence

from kernelkiln.compilers.arguments import Flag
from kernelkiln.compilers.nvcc import flags

# These change what a function's code is, and not where it lies or what lists it. Sanitisers, coverage, profiling and
# LTO all keep tables of a whole translation unit.
_HOST_FLAG = re.compile(
    r"[^-@].*|-[DUIOLl].*|-W(?![ap],).*|-Wp,-[DU][^,]*(?:,-[DU][^,]*)*|-Wa,--noexecstack|-w|-pedantic.*|-std=.*|-ansi"
    r"|-m(?!32|x32|record-mcount|nop-mcount).*|-i(?:system|quote|dirafter|nclude|macros|sysroot).*|--sysroot.*|-B.*"
    r"|-pthread|-pipe|-nostdinc.*|-stdlib=.*|-rdynamic|-shared|--param.*|-Qunused-arguments|--gcc-toolchain=.*"
    r"|-specs=.*/redhat-hardened-\w+"
    r"|-g(?:[0-3]|gdb[0-3]?|dwarf(?:-[2-5])?|line-tables-only|(?:no-)?(?:record-gcc-switches|column-info))?"
    r"|-fno-(?:lto|sanitize=.*|ident|canonical-system-headers|common|gnu-unique)"
    r"|-f(?:no-)?(?:PIC|pic|PIE|pie|plt|openmp(?:-simd|=.*)?|permissive|(?:function|data)-sections|exceptions|rtti"
    r"|strict-(?:aliasing|overflow|enums|flex-arrays.*)|wrapv|(?:un)?signed-char|omit-frame-pointer|builtin.*"
    r"|(?:asynchronous-)?unwind-tables|semantic-interposition|delete-null-pointer-checks|threadsafe-statics"
    r"|fast-math|math-errno|trapping-math|rounding-math|signed-zeros|finite-math-only|fp-contract=.*|cx-limited-range"
    r"|unsafe-math-optimizations|associative-math|reciprocal-math|excess-precision=.*|unroll-loops|inline.*|tree-.*"
    r"|align-.*|aligned-new.*|sized-deallocation|coroutines|concepts.*|char8_t|ext-numeric-literals|operator-names"
    r"|stack-protector.*|stack-clash-protection|cf-protection.*|hardened|trivial-auto-var-init=.*|zero-call-used-regs=.*"
    r"|visibility.*|diagnostics-.*|color-diagnostics|message-length=.*|max-errors=.*|template-.*|constexpr-.*"
    r"|(?:file|macro|debug)-prefix-map=.*|var-tracking.*|abi-version=.*|clang-abi-compat=.*|tls-model=.*"
    r"|optimize-sibling-calls|lifetime-dse|random-seed=.*|(?:input|exec)-charset=.*|use-ld=.*)"
)
# These leave device code to a later link, or list a whole translation unit's in debug information or by name.
_NVCC_FLAGS_AGAINST = (
    *("-G", "-dlto", "-lto", "-gen-opt-lto", "-ewp", "-e", "-keep-device-functions", "-astoolspatch", "-reloc-ptx"),
    *("-sanitize", "-hls", "-aug-hls", "-r"),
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
    return next((word for word in host_words if not _HOST_FLAG.fullmatch(word)), "")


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
