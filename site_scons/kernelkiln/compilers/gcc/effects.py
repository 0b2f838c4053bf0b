"""What is known of the effects of gcc's and clang's flags. Nothing is assumed of a flag that is not listed."""

import re
from collections.abc import Sequence

from kernelkiln.compilers.arguments import Flag

# With these, what each function refers to shows in the object. They do not change its code.
OWN_SECTIONS = ("-ffunction-sections", "-fdata-sections")
# These change what a function's code is, and not where it lies or what lists it. Sanitisers, coverage, profiling and
# LTO all keep tables of a whole translation unit.
CHANGES_ONLY_CODE = re.compile(
    r"[^-@].*|-[DUIOLl].*|-x.*|-W(?![ap],).*|-Wp,-[DU][^,]*(?:,-[DU][^,]*)*|-Wa,--noexecstack|-w|-pedantic.*|--?std=.*|-ansi"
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
    r"|diagnostics-(?!.*(?:-file|-output)).*"
    r"|visibility.*|color-diagnostics|message-length=.*|max-errors=.*|template-.*|constexpr-.*"
    r"|(?:file|macro|debug)-prefix-map=.*|var-tracking.*|abi-version=.*|clang-abi-compat=.*|tls-model=.*"
    r"|optimize-sibling-calls|lifetime-dse|random-seed=.*|(?:input|exec)-charset=.*|use-ld=.*)"
)
# These change more of the object, and still write no other file.
_CHANGES_ONLY_THE_OBJECT = re.compile(
    r"-fno-.*|-pg|-m.*|-specs=.*|--target=.*|-Wa,(?:-m[\w=-]+|--(?:no)?compress-debug-sections[\w=]*|--gdwarf-\d)"
    r"|-g(?:z.*|no-.*|strict-dwarf|full|(?:gnu-)?pubnames|statement-frontiers|variable-location-views)"
    r"|-f(?:sanitize.*|lto.*|fat-lto-objects|use-linker-plugin|instrument-functions.*|patchable-function-entry=.*"
    r"|common|openacc|ms-extensions|gnu.*|short-(?:enums|wchar)|pack-struct.*|float-store|trapv|non-call-exceptions"
    r"|conserve-stack|stack-check.*|split-stack|(?:simd|vect)-cost-model.*|unroll-all-loops|peel-loops|loop-.*|ipa-.*"
    r"|prefetch-loop-arrays|graphite.*|(?:slp-)?vectorize|merge-(?:all-)?constants|keep-inline-functions|check-new"
    r"|single-precision-constant|denormal-fp-math=.*|fp-model=.*|lax-vector-conversions|error-limit=.*|bracket-depth=.*"
    r"|macro-backtrace-limit=.*|track-macro-expansion.*|debug-types-section|(?:standalone|limit)-debug.*"
    r"|record-gcc-switches|relaxed-template-template-args|new-ttp-matching|use-cxa-atexit|for-scope)"
)


def writes_only_the_object(word: str) -> bool:
    return bool(CHANGES_ONLY_CODE.fullmatch(word) or _CHANGES_ONLY_THE_OBJECT.fullmatch(word))


# These are given to gcc or clang itself, and never through nvcc. Most are for clang's CUDA and HIP.
_NOT_FROM_NVCC = re.compile(
    r"-target|--(?:no-)?(?:offload-arch|cuda-gpu-arch|amdgpu-target|cuda-include-ptx)=.*|--driver-mode=g(?:\+\+|cc)"
    r"|--(?:cuda|hip|rocm|hip-device-lib|rocm-device-lib|ptxas)-path=.*|--(?:no-)?offload-compress|--hip-version=.*"
    r"|-no(?:gpu|cuda)(?:inc|lib)|--no-cuda-version-check|--(?:no-)?cuda-noopt-device-debug|--gpu-max-threads-per-block=.*"
    r"|-Xarch_(?:host|device)|-parallel-jobs=\d+|-Xcuda-(?:ptxas|fatbinary)|-v|--?compress-all"
    r"|--gcc-install-dir=.*|-no-canonical-prefixes"
    r"|-f(?:no-)?(?:gpu-(?:rdc|flush-denormals-to-zero|approx-transcendentals|default-stream=.*|defer-diag)"
    r"|cuda-(?:flush-denormals-to-zero|approx-transcendentals|short-ptr|allow-variadic-functions)"
    r"|hip-(?:fp32-correctly-rounded-divide-sqrt|new-launch-api|kernel-arg-name)|offload-uniform-block"
    r"|ansi-escape-codes|caret-diagnostics|addrsig|integrated-as|declspec|honor-.*|approx-func)"
)
# What LLVM is told with `-mllvm`. Its options for printing, dumping and timing are left out.
_TUNES_LLVM = re.compile(
    r"--?(?!.*(?:print|dump|debug|file|stats|time|remark|path))(?:amdgpu|nvptx|inline|unroll|enable|lsr|greedy)[\w=.-]*"
)


def host_flag_with_other_effects(parsed: Sequence[Flag]) -> str:
    """The first of gcc's or clang's own that may write another file, print to standard output, or be unknown."""

    def is_harmless(flag: Flag) -> bool:
        if flag.name == "-mllvm":
            return bool(_TUNES_LLVM.fullmatch(flag.value or ""))
        is_verbose = flag.name == "-v"
        return not is_verbose and all(writes_only_the_object(w) or _NOT_FROM_NVCC.fullmatch(w) for w in flag.words)

    return next((" ".join(flag.words) for flag in parsed if not is_harmless(flag)), "")
