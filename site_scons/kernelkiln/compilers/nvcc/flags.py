"""The grammar of nvcc's flags, and what nvcc passes on of them."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence

from kernelkiln.base.errors import KilnError
from kernelkiln.compilers.arguments import OPERAND, Flag, has, words_of
from kernelkiln.compilers.gcc.flags import parse_host, with_host_paths

MAX_RESPONSE_FILE_DEPTH = 15

# Each entry is `short` or `short:long`, as `nvcc --help` lists them up to CUDA 13.5.
_SWITCHES = """
    cuda cubin fatbin ptx optix-ir ltoir E:preprocess M:generate-dependencies MM:generate-nonsystem-dependencies
    MD:generate-dependencies-with-compile MMD:generate-nonsystem-dependencies-with-compile
    MP:generate-dependency-targets c:compile dc:device-c dw:device-w dlink:device-link link lib run
    objtemp:objdir-as-tempdir allow-unsupported-compiler use-local-env force-cl-env-setup pg:profile g:debug
    G:device-debug lineinfo:generate-line-info dlto:dlink-time-opt lto gen-opt-lto noeh:no-exceptions shared
    nohdinitlist:no-host-device-initializer-list nohdmoveforward:no-host-device-move-forward expt-relaxed-constexpr
    extended-lambda expt-extended-lambda m64 forward-unknown-to-host-compiler forward-unknown-to-host-linker
    forward-unknown-opts noprof:dont-use-profile dryrun v:verbose fdevice-syntax-only keep save-temps
    clean:clean-targets no-align-double nodlink:no-device-link use_fast_math extra-device-vectorization
    w:disable-warnings keep-device-functions src-in-ptx:source-in-ptx restrict Wreorder Wdefault-stream-launch
    Wmissing-launch-bounds Wext-lambda-captures-this Wno-deprecated-declarations Wno-deprecated-gpu-targets
    res-usage:resource-usage ewp:extensible-whole-program no-compress qpp-config astoolspatch:compile-as-tools-patch
    code-ls:list-gpu-code arch-ls:list-gpu-arch err-no:display-error-number no-err-no:no-display-error-number
    aug-hls:augment-host-linker-script r:relocatable-link reloc-ptx:relocatable-ptx jobserver h:help V:version
    enable-tile tile-only simt-only tilebc tilecubin tilefatbin v2:verbose2 prune Wconversion concat
    skip-ptx-semantics-check utf-8 safety-compat:safety-compatibility
"""
_WITH_VALUE = """
    MF:dependency-output MT:dependency-target-name o:output-file odir:output-directory ccbin:compiler-bindir
    arbin:archiver-binary cudart cudadevrt ldir:libdevice-directory target-dir:target-directory O:optimize
    Ofc:Ofast-compile dopt ftemplate-backtrace-limit ftemplate-depth x std m:machine static-global-template-stub
    device-entity-has-hidden-visibility t:threads split-compile split-compile-extended fdevice-time-trace keep-dir
    time idp:input-drive-prefix ddp:dependency-drive-prefix dp:drive-prefix arch:gpu-architecture
    code:gpu-code gencode:generate-code rdc:relocatable-device-code maxrregcount ftz prec-div prec-sqrt fmad
    default-stream hls:host-linker-script brief-diag:brief-diagnostics jtd:jump-table-density device-stack-protector
    compress-mode frandom-seed sanitize Xcudafe:cudafe-options Xcicc:cicc-options Xfatbin:fatbin-options
    Xcompiler:compiler-options Xlinker:linker-options Xarchive:archive-options Xptxas:ptxas-options
    Xnvlink:nvlink-options opt-info:optimization-info run-args e:entries Werror diag-error diag-suppress diag-warn
    tile-preview Xtileiras:tileiras-options stdlib apply-controls Xnvprune:nvprune-options fmax-errors
    fdevice-time-trace-granularity fdevice-sanitize
"""
_WITH_LIST = """
    include:pre-include l:library D:define-macro U:undefine-macro I:include-path isystem:system-include
    L:library-path optf:options-file
"""

_BLANKS = " \t\r\n"
MACRO_FLAGS = ("-D", "-U")
PATH_FLAGS = ("-I", "-isystem", "-include", "-L", "-l")
TARGET_FLAGS = ("-gencode", "-arch", "-code")
DEPFILE_FLAGS = ("-MD", "-MMD", "-MF", "-MT", "-MQ", "-MP")
FORWARDING_FLAGS = ("-forward-unknown-to-host-compiler", "-forward-unknown-opts")
# With one of these, nvcc writes something other than one object, or more than that.
OTHER_PRODUCT_FLAGS = (
    *("-cuda", "-cubin", "-fatbin", "-ptx", "-optix-ir", "-ltoir", "-E", "-M", "-MM", "-dlink", "-link", "-lib"),
    *("-run", "-shared", "-dryrun", "-clean", "-odir", "-fdevice-syntax-only", "-h", "-V", "-code-ls", "-arch-ls"),
    *("-tilebc", "-tilecubin", "-tilefatbin"),
)
SIDE_PRODUCT_FLAGS = ("-keep", "-keep-dir", "-save-temps", "-time", "-v", "-v2", "-fdevice-time-trace")
# Newer toolkits have these. Older ones take them for the host compiler's.
_ONCE_THE_HOSTS = ("-Wconversion", "-fmax-errors", "-stdlib")
LTO_FLAGS = ("-dlto", "-lto")
_ALSO_WHEN_LINKING = re.compile(r"-f(?:openmp|sanitize=.*|lto.*|profile-(?:arcs|generate.*))|--coverage|-pthread|-pg")


def _spellings(table: str) -> dict[str, str]:
    names = {}
    for entry in table.split():
        short, _, long = entry.partition(":")
        names[f"-{short}"] = names[f"--{long or short}"] = f"-{short}"
    return names


_SWITCH_NAMES, _LIST_NAMES = _spellings(_SWITCHES), _spellings(_WITH_LIST)
_VALUE_NAMES = _spellings(_WITH_VALUE) | _LIST_NAMES


def list_items(text: str) -> list[str]:
    """nvcc splits a list at commas outside double quotes, and removes one level of backslashes."""
    items = re.findall(r'(?:\\.|"(?:\\.|[^"\\])*"|[^,\\])+', text, re.DOTALL)
    return list(filter(None, (re.sub(r"\\(.)", r"\1", item).strip(_BLANKS) for item in items)))


def _path_items(text: str) -> list[str]:
    """In a list of paths a backslash is no escape, and quotes are dropped."""
    return list(filter(None, (item.replace('"', "").strip(_BLANKS) for item in re.findall(r'(?:"[^"]*"|[^,])+', text))))


def escaped(text: str) -> str:
    """A macro, written so that it reaches the compiler unchanged through nvcc's lists and its shell."""
    return re.sub(r'([\\,"])', r"\\\1", re.sub(r"([\\$`])", r"\\\1", text))


def quoted_path(path: str) -> str:
    """A path as an item of nvcc's lists. There is no way to get a quote or a `$` through to the compiler."""
    return f'"{path}"' if "," in path else path


def tool_word(word: str) -> str:
    """One word for `-Xcompiler` and its like, quoted for nvcc's list and for its shell."""
    return re.sub(r'([\\,"])', r"\\\1", word if re.fullmatch(r"[\w@%+=:,./-]+", word) else shlex.quote(word))


def unescaped(item: str) -> str:
    """What nvcc's shell makes of a list's item, which it is given in double quotes."""
    return re.sub(r"\\([\\$`])", r"\1", item)


def parse(words: Iterable[str]) -> list[Flag]:
    """nvcc's arguments."""
    flags, rest = [], iter(words)
    for word in rest:
        spelling, equals, value = word.partition("=")
        if not word.startswith("-") or word == "-":
            flags.append(Flag(OPERAND, word, (word,)))
        elif word in _SWITCH_NAMES:
            flags.append(Flag(_SWITCH_NAMES[word], None, (word,)))
        elif spelling in _VALUE_NAMES and equals:
            flags.append(Flag(_VALUE_NAMES[spelling], value, (word,)))
        elif spelling in _VALUE_NAMES:
            value = next(rest, "")
            flags.append(Flag(_VALUE_NAMES[spelling], value, (word, value)))
        elif re.fullmatch(r"-[IDULl].+|-[Otm]\d+", word, re.DOTALL):
            flags.append(Flag(word[:2], word[2:], (word,)))
        else:
            flags.append(Flag(word, None, (word,), known=False))
    return [flag._replace(known=False) if flag.name in _ONCE_THE_HOSTS else flag for flag in flags]


def is_in_table(spelling: str) -> bool:
    return spelling in _SWITCH_NAMES or spelling in _VALUE_NAMES


def options_in_help(text: str) -> list[tuple[str, str, str]]:
    """The long name, the value's placeholder if there is one, and the short name of each that `--help` lists."""
    return re.findall(r"^(--[\w-]+) ?(.*?) *(?:\((-[\w-]+)\)|--[\w-]+) *$", text, re.MULTILINE)


def values(flags: Iterable[Flag], *names: str) -> list[str]:
    """The values of nvcc's flags of these names, in order, with lists taken apart."""
    found: list[str] = []
    for flag in flags:
        if flag.name in names and flag.value is not None:
            if flag.name in MACRO_FLAGS:
                found += map(unescaped, list_items(flag.value))
            else:
                found += _path_items(flag.value) if flag.name in _LIST_NAMES else [flag.value]
    return found


def last_value(flags: Iterable[Flag], name: str) -> str | None:
    return next(reversed(values(flags, name)), None)


def _split(text: str, blanks: str) -> list[str]:
    pieces = re.findall(rf'((?:\\.|"(?:\\.|[^"\\])*"|[^{blanks}"\\])+)|(["\\])', text, re.DOTALL)
    if stray := next((stray for _, stray in pieces if stray), None):
        raise KilnError(f"nvcc's flags have a stray {stray} in: {text.strip()[:200]}; close or remove it")
    return [word for word, _ in pieces]


def split_variable(text: str) -> list[str]:
    """The words of `NVCC_APPEND_FLAGS` and its like, which keep their quotes and backslashes."""
    return _split(text, " \t")


def split_response_file(text: str) -> list[str]:
    """The words of an options file. nvcc drops a level of backslashes, and then the double quotes that have none."""
    words = (re.sub(r"\\(.)", r"\1", word, flags=re.DOTALL) for word in _split(text, _BLANKS))
    return [re.sub(r'(?<!\\)"', "", word) for word in words]


def with_options_files(parsed: Iterable[Flag], read: Callable[[str], str], depth: int = 0) -> list[Flag]:
    """nvcc's arguments, with what each `--options-file` holds in its place."""
    if depth > MAX_RESPONSE_FILE_DEPTH:
        raise KilnError(f"options files are nested more than {MAX_RESPONSE_FILE_DEPTH} deep; one may name itself")
    result: list[Flag] = []
    for flag in parsed:
        if flag.name != "-optf":
            result.append(flag)
        for name in values([flag], "-optf"):
            result += with_options_files(parse(split_response_file(read(name))), read, depth + 1)
    return result


def with_response_files(words: Sequence[str], read: Callable[[str], str]) -> list[str]:
    return words_of(with_options_files(parse(words), read))


def tool_words(text: str) -> list[str]:
    """What a program gets from `-Xcompiler` and its like: nvcc pastes the list's items into a shell command."""
    try:
        return shlex.split(" ".join(list_items(text)))
    except ValueError:
        raise KilnError(f"the quotes in {text} do not close; close them, or put the text in `defines`") from None


def passed_to_host(flags: Sequence[Flag], is_c: bool = False) -> list[str]:
    """What nvcc gives the host compiler for a C or C++ file, in nvcc's order."""
    result = []
    if (standard := last_value(flags, "-std")) and not is_c:
        result.append(f"-std={standard}")
    if has(flags, "-noeh"):
        result.append("-fno-exceptions")
    result += [word for text in values(flags, "-Xcompiler") for word in tool_words(text)]
    if has(flags, *FORWARDING_FLAGS):
        result += words_of(flag for flag in flags if not flag.known)
    # nvcc leaves its own `-O0` out, so a level under `-Xcompiler` stays in force.
    if (level := last_value(flags, "-O")) and level != "0":
        result.append(f"-O{level}")
    if has(flags, "-w"):
        result.append("-w")
    result += [f"-I{folder}" for folder in values(flags, "-I")]
    result += [word for folder in values(flags, "-isystem") for word in ("-isystem", folder)]
    result += [flag.name + macro for flag in flags for macro in values([flag], "-D", "-U")]
    if last_value(flags, "-default-stream") == "per-thread":
        result.append("-DCUDA_API_PER_THREAD_DEFAULT_STREAM=1")
    result += [word for file in values(flags, "-include") for word in ("-include", file)]
    kinds = ",".join(values(flags, "-Werror")).split(",")
    if "all-warnings" in kinds:
        result.append("-Werror")
    elif "deprecated-declarations" in kinds:
        result.append("-Werror=deprecated-declarations")
    if (depth := last_value(flags, "-ftemplate-depth")) and not is_c:
        result.append(f"-ftemplate-depth-{depth}")
    return result + [name for name in ("-g", "-pg") if has(flags, name)]


def link_flags(flags: Sequence[Flag]) -> list[str]:
    """The part of nvcc's arguments that matters when the host compiler links."""
    result = list(dict.fromkeys(filter(_ALSO_WHEN_LINKING.fullmatch, passed_to_host(flags))))
    for flag in flags:
        if flag.name == "-Xlinker":
            result += [word for part in tool_words(flag.value or "") for word in ("-Xlinker", part)]
        elif flag.name in ("-L", "-l"):
            result += [flag.name + value for value in values([flag], flag.name)]
        elif flag.name.startswith("-Wl,") and has(flags, "-forward-unknown-to-host-linker", "-forward-unknown-opts"):
            result.append(flag.name)
    return result


def device_link_flags(flags: Iterable[Flag]) -> list[str]:
    """The part of nvcc's arguments that matters when it links device code."""
    names = ("-Xnvlink", "-G", "-lineinfo", "-maxrregcount", "-cudadevrt", "-compress-mode", "-Xfatbin")
    return words_of(dict.fromkeys(flag for flag in flags if flag.name in names))


def with_paths(parsed: Iterable[Flag], change: Callable[[str], str]) -> list[str]:
    """Each flag as one text, with the paths changed that only say where a file is."""

    def changed(flag: Flag) -> str:
        if flag.name in (*PATH_FLAGS, "-ccbin"):
            inner = [change(path) for path in values([flag], flag.name)]
            return f"{flag.name}{' ' * (len(flag.name) > 2)}{','.join(map(quoted_path, inner))}"
        if flag.name == "-Xcompiler":
            return " ".join([flag.name, *with_host_paths(parse_host(tool_words(flag.value or "")), change)])
        return shlex.join(flag.words) if flag.known else with_host_paths([flag], change)[0]

    return list(map(changed, parsed))


def threads(flags: Iterable[Flag], targets: int, cores: int) -> int:
    """How many cores one nvcc run keeps busy."""
    busy = 1
    for name, value, _, _ in flags:
        if value and value.isdecimal() and name == "-t":
            busy = max(busy, min(int(value) or cores, targets))
        elif value and value.isdecimal() and name in ("-split-compile", "-split-compile-extended"):
            busy = max(busy, int(value) or cores)
    return max(min(busy, cores), 1)


def is_relocatable(flags: Sequence[Flag]) -> bool:
    return has(flags, "-dc", *LTO_FLAGS) or last_value(flags, "-rdc") == "true"


def language_of(path: str, flags: Iterable[Flag]) -> str:
    """What nvcc takes a file for: "cu", "c++" or "c"."""
    by_suffix = {".cu": "cu", ".c": "c"}.get(os.path.splitext(path)[1], "c++")
    return last_value(flags, "-x") or by_suffix


def possible_files(words: Iterable[str]) -> Iterator[str]:
    """Every piece of the arguments that could name a file, as in `-specs=FILE`, `@FILE` or `-Xptxas -optf,FILE`."""
    for word in words:
        if not word.startswith(("-D", "-I")):
            yield from (piece for piece in {word, *re.split(r"[=,@ ]", word)} if piece and piece[0] != "-")


def least_driver(words: Sequence[str]) -> int:
    """The oldest driver that reads the fatbins, as the driver API numbers it, or 0 for any of the toolkit's."""
    return 12040 if re.search(r"compress-mode[= ](?:size|balance)", " ".join(words)) else 0
