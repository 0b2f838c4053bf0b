"""A compiler and its flags as a recipe, with a key for all that is known before the compiler runs."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kernelkiln.base.files import digest, read_text
from kernelkiln.base.quantities import MIB
from kernelkiln.base.secrets import Secrets
from kernelkiln.compilers.arguments import Flag, given, has, words_of
from kernelkiln.compilers.gcc import flags as host_flags
from kernelkiln.compilers.gcc.effects import CHANGES_ONLY_CODE
from kernelkiln.compilers.gcc.host import NVCC_FLAG_VARIABLES
from kernelkiln.compilers.gcc.lookups import SYSTEM_FOLDERS
from kernelkiln.compilers.nvcc import flags
from kernelkiln.compilers.nvcc.optimisation import reduced_optimisation
from kernelkiln.engine.workspace import Workspace
from kernelkiln.model import lazy
from kernelkiln.model.items import Kind, Recipe
from kernelkiln.model.path_use import PathUse
from kernelkiln.sharing.cuttable import (
    MOST_MEMBERS_WITH_DEBUG_INFORMATION,
    flag_against_cutting,
    has_plain_device_steps,
    why_not_deferred,
    why_not_divided,
)
from kernelkiln.toolkits.dry_runs import targets_of_nvcc
from kernelkiln.toolkits.spelling import has_keyword_for_targets

# Objects that an earlier way of compiling or checking made are not reused, so any change of that raises this.
REVISION = 6
MAX_OPTIONS_FILE_BYTES = 16 * MIB
FLAGS_PART = "its flags"
LAZY_PART = "lazy="
_GPUS_PART = "the GPUs that -arch=native or -arch=all means"
_MACHINE_PART = "the processor that `native` means"
_IN_STEP_PLATFORM = ("the toolkit", "the host compiler", "the way of compiling", _MACHINE_PART)


class Arguments(NamedTuple):
    """A parsed command. `program` names its compilers, and `own` are the flags that follow.

    `whole` is all that the compiler takes for its arguments: with those of nvcc's variables and options files.
    """

    program: Sequence[str]
    own: Sequence[Flag]
    whole: Sequence[Flag]


def with_options_files(workspace: Workspace, parsed: Iterable[Flag]) -> list[Flag]:
    return flags.with_options_files(parsed, lambda name: read_text(workspace.root / name, MAX_OPTIONS_FILE_BYTES))


def nvcc_arguments(workspace: Workspace, program: Sequence[str], words: Sequence[str]) -> Arguments:
    before, after = (flags.parse(flags.split_variable(workspace.environ.get(name, ""))) for name in NVCC_FLAG_VARIABLES)
    own = flags.parse(words)
    return Arguments(program, own, with_options_files(workspace, [*before, *own, *after]))


def host_arguments(program: str, words: Sequence[str]) -> Arguments:
    return Arguments([program], parsed := host_flags.parse_host(words), parsed)


def _for_the_host(workspace: Workspace, arguments: Arguments, is_cuda: bool) -> list[Flag]:
    """The host compiler's arguments. One that names no file stays as it is, as in gcc."""

    def read(name: str) -> str:
        is_file = os.path.isfile(workspace.root / name)
        return read_text(workspace.root / name, MAX_OPTIONS_FILE_BYTES) if is_file else shlex.quote(f"@{name}")

    parsed = host_flags.parse_host(flags.passed_to_host(arguments.whole)) if is_cuda else arguments.whole
    return host_flags.with_at_files(parsed, read)


def _search_folders(workspace: Workspace, host: Sequence[Flag], kind: Kind) -> tuple[str, ...]:
    """In about the compiler's order."""
    by_language = "C_INCLUDE_PATH" if kind is Kind.C_FILE else "CPLUS_INCLUDE_PATH"
    inherited = (folder for name in ("CPATH", by_language) for folder in workspace.environ.get(name, "").split(":"))
    named = (folder for name in ("-iquote", "-I", "-isystem") for folder in given(host, name))
    toolkit = workspace.toolkit.include_dirs if kind.is_cuda else ()
    folders = [*named, *inherited, *toolkit, *SYSTEM_FOLDERS, *given(host, "-idirafter")]
    return tuple(dict.fromkeys(folder.rstrip("/") or "/" for folder in folders if folder))


def _this_processor() -> str:
    processor = Path("/proc/cpuinfo").read_text(errors="replace").partition("\n\n")[0]
    return digest(re.findall(r"^(?:model name|flags|Features|CPU part|cache size)\b.*", processor, re.MULTILINE))


def _path_use(workspace: Workspace, whole: Sequence[Flag], host: Sequence[Flag], portable: Sequence[str]) -> PathUse:
    """A folder that is still in the `portable` flags stands in a value."""
    return PathUse(
        prefix_maps=host_flags.prefix_maps([*host_flags.parse_host(workspace.prefix_maps), *host]),
        spelled_roots=sorted(workspace.paths.roots_in(os.fsencode(" ".join(portable)))),
        has_host_debug_information=host_flags.has_debug_information(host),
        has_device_debug_information=has(whole, "-G", "-lineinfo", "-opt-info", "-sanitize", "-fdevice-sanitize"),
        has_other_tables=not all(map(CHANGES_ONLY_CODE.fullmatch, words_of(host))),
    )


def _with_key(recipe: Recipe, workspace: Workspace, arguments: Arguments, host: Sequence[Flag]) -> Recipe:
    """The compiler's files, and the variables that it asks for, are observed as it runs."""
    paths, toolkit, compiler, settings = workspace.paths, workspace.toolkit, workspace.host, workspace.settings
    with_paths = flags.with_paths if recipe.kind.is_cuda else host_flags.with_host_paths
    portable = with_paths(arguments.whole, paths.portable)
    # A compiler finds its own files beside the name that it was started by.
    nvcc = paths.portable(arguments.program[0]) if recipe.kind.is_cuda else ""
    parts = {
        "the toolkit": digest(toolkit.identity, nvcc),
        "the host compiler": digest(compiler.identity, paths.portable(compiler.path), os.uname().machine),
        FLAGS_PART: digest(portable),
        "the headers that its generated code starts with": digest(recipe.kind.value, recipe.preamble),
        # nvcc alone writes the source's absolute path into an object, so a release takes only our own steps' work.
        "the way of compiling": digest(
            REVISION, settings.stable, settings.stable and settings.pieces, workspace.maps_paths, not workspace.stand_in
        ),
        **recipe.parts,
    }
    if host_flags.names_this_machine(host):
        parts[_MACHINE_PART] = _this_processor()
    if recipe.kind.is_cuda and has_keyword_for_targets(arguments.whole):
        targets = targets_of_nvcc([*arguments.program, *words_of(arguments.own)], workspace.root, workspace.environ)
        recipe, parts[_GPUS_PART] = replace(recipe, targets=recipe.targets or targets), digest(list(map(str, targets)))
    variables = [name for name in NVCC_FLAG_VARIABLES if recipe.kind.is_cuda and workspace.environ.get(name)]
    spelled_parts = {
        "the toolkit": [f"CUDA {toolkit.nvcc_version} at {arguments.program[0]}"],
        "the host compiler": [f"{compiler.banner} at {compiler.path}"],
        FLAGS_PART: portable,
        _GPUS_PART: list(map(str, recipe.targets)),
        **{name: [workspace.environ[name]] for name in variables},
    }
    hide = Secrets(workspace.environ).hide
    spelled_parts = {part: list(map(hide, words)) for part, words in spelled_parts.items()}
    path_use = _path_use(workspace, arguments.whole if recipe.kind.is_cuda else (), host, portable)
    return replace(recipe, parts=parts, spelled_parts=spelled_parts, portable_flags=tuple(portable), path_use=path_use)


def _with_steps(recipe: Recipe, workspace: Workspace, arguments: Arguments, host: Sequence[Flag], cores: int) -> Recipe:
    """How nvcc's steps are run, shared and cached."""
    settings, whole = workspace.settings, arguments.whole
    has_launcher = bool(settings.launcher) and not settings.stable
    if has_launcher or recipe.runs_whole or has(whole, *flags.SIDE_PRODUCT_FLAGS):
        against_cutting = "launcher=" if has_launcher else "a flag that keeps nvcc's steps from being run separately"
        threads = flags.threads(whole, len(recipe.targets), cores)
        return replace(recipe, runs_whole=True, limit=1, against_cutting=against_cutting, threads=threads)

    def without_threads(parsed: Iterable[Flag]) -> list[Flag]:
        """`--threads` only says how nvcc runs its steps, which a worker decides itself."""
        return [flag for flag in parsed if flag.name != "-t"]

    against_cutting, is_plain = flag_against_cutting(whole, words_of(host)), has_plain_device_steps(whole)
    most_members = MOST_MEMBERS_WITH_DEBUG_INFORMATION if recipe.path_use.has_host_debug_information else recipe.limit
    # A release's bytes must not depend on what was compiled before.
    caches_steps = is_plain and not settings.stable
    macros = flags.with_paths((flag for flag in whole if flag.name in flags.MACRO_FLAGS), str)
    return replace(
        recipe,
        command=(*arguments.program, *words_of(without_threads(arguments.own))),
        fallback=tuple(words_of(without_threads(flags.parse(recipe.fallback)))),
        limit=1 if against_cutting else min(recipe.limit, most_members),
        against_cutting=against_cutting,
        step_platform=digest(list(map(recipe.parts.get, _IN_STEP_PLATFORM))) if caches_steps else "",
        may_patch_object=is_plain and not recipe.path_use.has_other_tables,
        against_deferring=why_not_deferred(whole, words_of(host)),
        against_dividing=why_not_divided(whole),
        relocatable_macros=tuple(macros) if flags.is_relocatable(whole) else None,
        threads=flags.threads(without_threads(whole), len(recipe.targets), cores),
    )


def complete(recipe: Recipe, workspace: Workspace, arguments: Arguments, cores: int) -> Recipe:
    """Give it its command, and all that follows from that."""
    is_cuda = recipe.kind.is_cuda
    host = _for_the_host(workspace, arguments, is_cuda)
    recipe = replace(
        _with_key(recipe, workspace, arguments, host),
        command=(*arguments.program, *words_of(arguments.own)),
        would_fuse=is_cuda and recipe.limit > 1,
        search_folders=_search_folders(workspace, host, recipe.kind),
        forced_includes=(*host_flags.forced_includes(host), *["cuda_runtime.h"] * is_cuda),
        reduced_optimisation=reduced_optimisation(arguments.whole) if is_cuda else "",
    )
    if is_cuda:
        return _with_steps(recipe, workspace, arguments, host, cores)
    return replace(recipe, runs_whole=True, limit=1)


def as_lazy(recipe: Recipe, workspace: Workspace) -> Recipe:
    """Its compiles cost much less, so they are learned apart."""
    parts = {**recipe.parts, LAZY_PART: digest(lazy.FORMAT, workspace.laziness.is_whole)}
    return replace(recipe, is_lazy=True, parts=parts, cost_key=f"lazy/{recipe.cost_key}")
