"""A compiler and its flags as a recipe, with a key that covers all that they mean on this machine."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from kernelkiln.base.files import digest, read_text
from kernelkiln.base.quantities import MIB
from kernelkiln.compilers.arguments import Flag
from kernelkiln.compilers.gcc.effects import CHANGES_ONLY_CODE
from kernelkiln.compilers.gcc.flags import forced_includes, parse_host
from kernelkiln.compilers.gcc.host import HEADER_PATH_VARIABLES, NVCC_FLAG_VARIABLES
from kernelkiln.compilers.gcc.lookups import SYSTEM_FOLDERS
from kernelkiln.compilers.nvcc import flags
from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.items import Kind, Recipe
from kernelkiln.sharing.cuttable import (
    MOST_MEMBERS_WITH_DEBUG_INFORMATION,
    flag_against_cutting,
    has_plain_device_steps,
)
from kernelkiln.store.inputs import Places
from kernelkiln.toolkits.dry_runs import targets_of_nvcc
from kernelkiln.toolkits.spelling import has_keyword_for_targets

# Objects that an earlier way of compiling or checking made are not reused, so any change of that raises this.
REVISION = 3
MAX_OPTIONS_FILE_BYTES = 16 * MIB
_NVCC_PROFILE = ("CUDAFE_FLAGS", "PTXAS_FLAGS", "NVVM_FLAGS", "CICC_FLAGS", "INCLUDES", "SYSTEM_INCLUDES")
RESULT_VARIABLES = (
    *(*NVCC_FLAG_VARIABLES, *HEADER_PATH_VARIABLES, *_NVCC_PROFILE),
    *("GCC_EXEC_PREFIX", "COMPILER_PATH", "CUDA_NVCC_FLAGS", "SOURCE_DATE_EPOCH"),
)
_GPUS_PART = "the GPUs that its flags stand for"
# A step's own flags and input show these.
_NOT_IN_STEP_KEYS = ("its flags", "the folder that a macro names", "the kind of its depfile", _GPUS_PART)
_COMPILERS_OWN_VARIABLE = re.compile(r"(?:CCC|CICC|CUDAFE|GCC|LIBNVVM|NVVM|NV_NVVM|OCG|PTXAS)_(?!COLORS|URLS|VERSION)")


def with_options_files(workspace: Workspace, words: Sequence[str]) -> tuple[list[str], list[str]]:
    """nvcc's arguments with options files opened, and the texts of those files."""
    texts: list[str] = []

    def read(name: str) -> str:
        texts.append(read_text(workspace.root / name, MAX_OPTIONS_FILE_BYTES))
        return texts[-1]

    return flags.with_response_files(words, read), texts


def _host_words(workspace: Workspace, words: Sequence[str]) -> list[str]:
    """The host compiler's arguments with `@FILE` opened, for finding the folders that they name."""
    opened = []
    for word in words:
        file = workspace.root / word[1:]
        is_file = word.startswith("@") and os.path.isfile(file)
        opened += shlex.split(read_text(file, MAX_OPTIONS_FILE_BYTES)) if is_file else [word]
    return opened


def _search_folders(workspace: Workspace, host_words: Sequence[str], kind: Kind) -> tuple[str, ...]:
    """In the compiler's order. A folder that is also a system folder is searched only as that."""
    parsed = parse_host(host_words)

    def given(name: str) -> list[str]:
        return [flag.value.rstrip("/") or "/" for flag in parsed if flag.name == name and flag.value]

    def inherited(name: str) -> list[str]:
        text = workspace.environ.get(name, "")
        return [folder or "." for folder in text.split(os.pathsep)] if text else []

    by_language = inherited("C_INCLUDE_PATH" if kind is Kind.C_FILE else "CPLUS_INCLUDE_PATH")
    system = [*given("-isystem"), *by_language, *SYSTEM_FOLDERS, *given("-idirafter")]
    toolkit = workspace.toolkit.include_dirs if kind.is_cuda else ()
    ordinary = [folder for folder in (*given("-I"), *inherited("CPATH")) if folder not in system]
    return tuple(dict.fromkeys([*given("-iquote"), *ordinary, *given("-isystem"), *toolkit, *system]))


def _this_processor() -> str:
    processor = Path("/proc/cpuinfo").read_text(errors="replace").partition("\n\n")[0]
    return digest(re.findall(r"^(?:model name|flags|Features|CPU part|cache size)\b.*", processor, re.MULTILINE))


def _own_variables(environ: Mapping[str, str]) -> list[tuple[str, str]]:
    return sorted(item for item in environ.items() if _COMPILERS_OWN_VARIABLE.match(item[0]))


def _spelled(flag: Flag, places: Places) -> str:
    """As the key has it, where only a macro keeps its folders."""
    return " ".join(flag.words if flag.name == "-D" else map(places.portable_text, flag.words))


def complete(recipe: Recipe, workspace: Workspace, program_words: int, cores: int) -> Recipe:
    """Fill in what follows from the command, of which the first `program_words` name the compilers."""
    places, environ, settings = workspace.places, workspace.environ, workspace.settings
    words, texts = list(recipe.command[program_words:]), list[str]()
    if recipe.kind.is_cuda:
        before, after = (flags.split_variable(environ.get(name, "")) for name in NVCC_FLAG_VARIABLES)
        words, texts = with_options_files(workspace, [*before, *words, *after])
        host_words = _host_words(workspace, flags.host_flags(words))
    else:
        host_words = _host_words(workspace, words)
    parsed = flags.parse(words)
    # A macro's value is code, so a folder in it stays as it is.
    macros = [word for word in host_words if word.startswith("-D")]
    # Under `run`, only the cache has objects, and none that reads the clock. CI sets this one anew for each commit.
    variables = [name for name in RESULT_VARIABLES if not (workspace.stand_in and name == "SOURCE_DATE_EPOCH")]
    parts = {
        "the toolkit": workspace.toolkit.identity,
        "the host compiler": digest(workspace.host.identity, os.uname().machine),
        "the compiler's environment variables": digest(
            [(name, places.portable_text(environ[name])) for name in variables if environ.get(name)]
        ),
        "its flags": digest([places.portable_text(word) for word in (*words, *texts)], macros),
        "the headers that its generated code starts with": digest(recipe.kind.value, recipe.preamble),
        # nvcc alone writes the source's absolute path into an object, so a release takes only our own steps' work.
        "the way of compiling": digest(REVISION, settings.stable, workspace.maps_paths),
        **recipe.parts,
    }
    own_variables = _own_variables(environ)
    if workspace.stand_in:
        # Started by a relative path, nvcc names its own headers by relative paths too.
        relative_name = "" if os.path.isabs(recipe.command[0]) else recipe.command[0]
        # One program is clang or clang++ by its name.
        name = "" if recipe.kind.is_cuda else ("++" in os.path.basename(recipe.command[0]), workspace.host.banner)
        parts["how the compiler was started"] = digest(relative_name, name, places.portable_text(str(own_variables)))
    if flags.names_this_machine(host_words):
        parts["the machine that `native` means"] = _this_processor()
    if recipe.kind.is_cuda and has_keyword_for_targets(parsed):
        targets = targets_of_nvcc(recipe.command, workspace.root, environ)
        recipe, parts[_GPUS_PART] = replace(recipe, targets=recipe.targets or targets), digest(list(map(str, targets)))
    macros_with_folders = [macro for macro in macros if any(folder in macro for folder in places.movable)]
    if macros_with_folders:
        parts["the folder that a macro names"] = places.exact_location
    own_flags = parsed if recipe.kind.is_cuda else parse_host(words)
    spelled_parts = {
        "the toolkit": [f"CUDA {workspace.toolkit.nvcc_version} in {workspace.toolkit.root}"],
        "the host compiler": [f"{workspace.host.banner} at {workspace.host.path}", *workspace.host_additions.split()],
        "the compiler's environment variables": [f"{name}={environ[name]}" for name in variables if environ.get(name)],
        "its flags": [_spelled(flag, places) for flag in own_flags],
        "how the compiler was started": [recipe.command[0], *map("=".join, own_variables)],
        "the folder that a macro names": macros_with_folders,
        _GPUS_PART: list(map(str, recipe.targets)),
    }
    forced = forced_includes(host_words)
    named = {name for name in flags.possible_files([*words, *host_words]) if name not in forced}
    launcher = () if settings.stable else settings.launcher
    own_steps = recipe.kind.is_cuda and not (launcher or recipe.runs_whole or flags.has_side_products(words))
    command = tuple(flags.without_threads(recipe.command)) if own_steps else recipe.command
    busy_words = flags.without_threads(words) if own_steps else words
    against_cutting = flag_against_cutting(parsed, host_words)
    records_folders = flags.records_folders(words if recipe.kind.is_cuda else [], host_words)
    is_host_file = workspace.stand_in and recipe.kind in (Kind.C_FILE, Kind.CXX_FILE)
    # A release's bytes must not depend on what was compiled before.
    keeps_steps = not settings.stable and (is_host_file or (own_steps and has_plain_device_steps(parsed)))
    step_parts = sorted(part for part in parts.items() if part[0] not in _NOT_IN_STEP_KEYS)
    if not own_steps:
        against_cutting = "launcher=" if launcher else "a flag that makes nvcc run its steps itself"
    limit = 1 if against_cutting else recipe.limit
    if flags.records_folders([], host_words):
        limit = min(limit, MOST_MEMBERS_WITH_DEBUG_INFORMATION)
    return replace(
        recipe,
        limit=limit,
        against_cutting=against_cutting,
        would_fuse=recipe.kind.is_cuda and recipe.limit > 1,
        command=command,
        fallback=tuple(flags.without_threads(recipe.fallback)) if own_steps else recipe.fallback,
        parts=parts,
        spelled_parts=spelled_parts,
        search_folders=_search_folders(workspace, host_words, recipe.kind),
        forced_includes=(*forced, "cuda_runtime.h") if recipe.kind.is_cuda else tuple(forced),
        named_files=tuple(sorted(name for name in named if os.path.isfile(places.absolute(name)))),
        records_folders=records_folders,
        runs_whole=not own_steps,
        step_key=digest(step_parts) if keeps_steps else "",
        heeds_positions=records_folders or not all(map(CHANGES_ONLY_CODE.fullmatch, host_words)),
        threads=flags.threads(busy_words, len(recipe.targets), cores) if recipe.kind.is_cuda else 1,
    )
