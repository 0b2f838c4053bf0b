"""The flags with which nvcc is known to write its object and its messages, and to do nothing else."""

import re
from collections.abc import Sequence

from kernelkiln.compilers.arguments import Flag, has
from kernelkiln.compilers.gcc.effects import writes_only_the_object
from kernelkiln.compilers.nvcc import flags

_HARMLESS = """
    include l D U I isystem L ccbin allow-unsupported-compiler arbin cudart cudadevrt pg g G lineinfo opt-info O Ofc
    dopt dlto lto gen-opt-lto ftemplate-backtrace-limit ftemplate-depth noeh x std nohdinitlist nohdmoveforward
    expt-relaxed-constexpr extended-lambda expt-extended-lambda m m64 Xcompiler Xlinker Xarchive Xnvlink Xnvprune
    static-global-template-stub device-entity-has-hidden-visibility forward-unknown-to-host-compiler
    forward-unknown-to-host-linker forward-unknown-opts t split-compile split-compile-extended no-align-double nodlink
    arch code gencode rdc e maxrregcount use_fast_math ftz prec-div prec-sqrt fmad extra-device-vectorization
    default-stream w keep-device-functions src-in-ptx restrict Wreorder Wdefault-stream-launch Wmissing-launch-bounds
    Wext-lambda-captures-this Wno-deprecated-declarations Wno-deprecated-gpu-targets Werror res-usage ewp no-compress
    astoolspatch err-no no-err-no diag-error diag-suppress diag-warn brief-diag jtd reloc-ptx device-stack-protector
    compress-mode frandom-seed sanitize fdevice-sanitize simt-only concat skip-ptx-semantics-check utf-8
"""
_HARMLESS_NAMES = {f"-{name}" for name in _HARMLESS.split()}
_VALUE = r"|[\w+][\w,=+-]*"
_HARMLESS_FOR_TOOL = {
    "-Xptxas": re.compile(
        r"--?(?:v|verbose|O\d?|opt-level|w|Werror|warn.*|(?:disable|suppress|no)-.*|dlcm|dscm|flcm|fscm|(?:def|force)-.*"
        r"|register-usage-level|regUsageLevel|max(?:rregcount|ntid)|minnctapersm|allow-expensive-optimizations|fmad"
        r"|split-compile|lineinfo|generate-line-info|g|device-debug|Ofc|Ofast-compile|abi|pic|position-independent-code"
        r"|dont-merge-basicblocks|return-at-end|preserve-relocs|override-directive-values)(?:=[\w,+-]*)?" + _VALUE
    ),
    "-Xcudafe": re.compile(
        r"--(?:diag_\w+|display_error_number|promote_warnings|no_warnings|remarks|error_limit|pending_instantiations"
        r"|brief_diagnostics)(?:=[\w,]*)?" + _VALUE
    ),
    "-Xcicc": re.compile(r"-O\d|--?Ofast-compile(?:=\w+)?" + _VALUE),
    "-Xfatbin": re.compile(r"--?compress[\w=-]*" + _VALUE),
}
# nvcc's shell gets a macro between double quotes. It must not end them, or ask for a variable or a command's output.
_PLAIN_MACRO = re.compile(r'(?:[^\\$`]|\\[^"])*')


def _is_harmless(flag: Flag, forwards: bool) -> bool:
    if flag.name in flags.MACRO_FLAGS:
        value = flag.value or ""
        return not re.search(r"[\r\n]", value) and all(map(_PLAIN_MACRO.fullmatch, flags.list_items(value)))
    if re.search(r"[$`\n\\']" if flag.name in flags.PATH_FLAGS else r"[$`\n]", "".join(flag.words)):
        return False
    if flag.name in _HARMLESS_FOR_TOOL:
        return all(map(_HARMLESS_FOR_TOOL[flag.name].fullmatch, flags.tool_words(flag.value or "")))
    if flag.name == "-Xcompiler":
        return not re.search(r"[;&|<>]", flag.value or "")
    if flag.name == "-t":
        return (flag.value or "").isdecimal()
    return flag.name in _HARMLESS_NAMES if flag.known else forwards


def flag_with_other_effects(parsed: Sequence[Flag]) -> str:
    """The first that may write another file, print to standard output, or be unknown. Empty if there is none."""
    forwards = has(parsed, *flags.FORWARDING_FLAGS)
    if flag := next((flag for flag in parsed if not _is_harmless(flag, forwards)), None):
        return " ".join(flag.words)
    return next((word for word in flags.passed_to_host(parsed) if not writes_only_the_object(word)), "")
