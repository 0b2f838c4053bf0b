"""`compile_commands.json` for another tool's build, from the commands that its runs have seen.

A run sees only what is out of date, so the commands are kept from one run to the next.
"""

import contextlib
import functools
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import read_state, write_if_changed, write_state
from kernelkiln.base.secrets import HIDDEN, Secrets
from kernelkiln.base.tools import Probes
from kernelkiln.compilers import clangd
from kernelkiln.compilers.arguments import OPERAND, Flag, given, words_of
from kernelkiln.compilers.gcc.flags import parse_host
from kernelkiln.compilers.nvcc import flags
from kernelkiln.frontends.commands.invocation import Invocation
from kernelkiln.frontends.commands.lookahead import Upcoming
from kernelkiln.toolkits.started import which
from kernelkiln.toolkits.toolkit import probe

FORMAT = 1
_FILE = "editor.json"
# nvcc's default, and gcc's since version 11. An older clangd would take C++14.
_DEFAULT_STANDARD = "-std=gnu++17"
# It tells our database from one that must not be overwritten.
_MARK = "-DKERNELKILN_COMPILE_COMMANDS"
_PATH_VARIABLES = {"CPATH": "-I", "C_INCLUDE_PATH": "-isystem", "CPLUS_INCLUDE_PATH": "-isystem"}


class NothingRecorded(KilnError):
    """No run in a folder has seen a compile."""


class _Compile(NamedTuple):
    """How one source was last compiled. The `words` have response files and nvcc's variables opened."""

    cwd: str
    program: str
    words: list[str]


def _folders_in_variables(environ: Mapping[str, str]) -> list[str]:
    """An editor does not have the build's environment."""
    pairs = ((flag, folder) for name, flag in _PATH_VARIABLES.items() for folder in environ.get(name, "").split(":"))
    return [word for pair in pairs if pair[1] for word in pair]


class EditorCommands:
    """Those of one run, by their sources."""

    def __init__(self) -> None:
        self._compiles: dict[str, _Compile] = {}

    def add(self, invocation: Invocation, environ: Mapping[str, str]) -> None:
        if invocation.is_heavy or invocation.is_light:
            whole = invocation.with_variables(environ) if invocation.is_nvcc else invocation.opened
            words = [*words_of(flag for flag in whole if flag.name != OPERAND), *_folders_in_variables(environ)]
            program = which(invocation.program, environ.get("PATH", ""), invocation.cwd) or invocation.program
            for source in invocation.sources:
                path = os.path.normpath(os.path.join(invocation.cwd, source))
                self._compiles[path] = _Compile(invocation.cwd, program, words)

    def save(self, folder: Path, listed: Iterable[tuple[Upcoming, Mapping[str, str]]], secrets: Secrets) -> None:
        """With those of earlier runs, and those that a graph has `listed` but the build has not started.

        The database lies in the tree, so a secret is left out. A macro that held one is still defined.
        """
        if not self._compiles:
            return
        seen, self._compiles = self._compiles, {}
        for each, environ in listed:
            if not any(os.path.normpath(os.path.join(each.cwd, word)) in seen for word in each.words[-4:]):
                with contextlib.suppress(KilnError, OSError, ValueError):
                    self.add(Invocation(each.cwd, each.words, future_files=each.response_files), environ)
        hide, earlier = functools.cache(lambda word: secrets.hide(word).replace(HIDDEN, "0")), _recorded(folder)
        new = {path: each._replace(words=list(map(hide, each.words))) for path, each in (self._compiles | seen).items()}
        if (compiles := earlier | new) != earlier:
            write_state(folder / _FILE, FORMAT, compiles=compiles)


def _recorded(folder: Path) -> dict[str, _Compile]:
    """Those whose sources are still there."""
    compiles = read_state(folder / _FILE, FORMAT).get("compiles", {})
    return {path: _Compile(*fields) for path, fields in compiles.items() if os.path.isfile(path)}


class _Translator:
    def __init__(self, tools: Path) -> None:
        self._probes, self._headers = Probes(tools / "probes"), tools / "clangd"
        self._cuda_flags = functools.cache(self._find_cuda_flags)

    def _find_cuda_flags(self, nvcc: str) -> list[str]:
        clangd.write_headers(self._headers)
        toolkit = probe(nvcc, os.environ, self._probes)
        return clangd.cuda_flags(toolkit.root, toolkit.version, toolkit.include_dirs, self._headers)

    def _for_nvcc(self, source: str, each: _Compile) -> tuple[str, list[str], list[Flag]]:
        parsed = flags.parse(each.words)
        language = flags.language_of(source, parsed)
        cuda_flags = self._cuda_flags(os.path.join(each.cwd, each.program))
        own = cuda_flags if language == "cu" else [word for word in cuda_flags if word.startswith("-isystem")]
        if language == "cu":
            own = [*own, *clangd.feature_macros(parsed), *["-fgpu-rdc"] * flags.is_relocatable(parsed)]
        return language, own, parse_host(flags.passed_to_host(parsed, is_c=language == "c"))

    def entry(self, source: str, each: _Compile) -> dict[str, object]:
        name = os.path.basename(each.program)
        if name == "nvcc":
            language, own, host = self._for_nvcc(source, each)
            words = clangd.flags_that_matter(host)
        else:
            host = [flag for flag in parse_host(each.words) if flag.name not in ("-o", "-c", *flags.DEPFILE_FLAGS)]
            is_c = source.endswith(".c") and "++" not in name
            language, own = "".join(given(host, "-x")[-1:]) or ("c" if is_c else "c++"), []
            is_clangs = "clang" in os.path.basename(os.path.realpath(each.program))
            words = words_of(host) if is_clangs else [f"-x{language}", *clangd.flags_that_matter(host)]
        has_standard = language == "c" or any(word.startswith(("-std=", "--std=")) for word in words)
        words = [*own, *([] if has_standard else [_DEFAULT_STANDARD]), *words, _MARK, "-c", source]
        # An installer removes the folder that it has built in.
        folder = each.cwd if os.path.isdir(each.cwd) else os.path.dirname(source)
        return {"directory": folder, "file": source, "arguments": ["clang" if language == "c" else "clang++", *words]}


def write_database(folder: Path, path: Path, tools: Path) -> int:
    """From the record in `folder`. Returns the number of its files."""
    compiles, translator = _recorded(folder), _Translator(tools)
    if not compiles:
        raise NothingRecorded("no build under `kernelkiln run` has compiled anything from this folder; run one first")
    if os.path.lexists(path) and not clangd.is_our_database(path, _MARK):
        raise KilnError(f"{path} was written by another tool; remove it, or name another file")
    entries = [translator.entry(source, each) for source, each in sorted(compiles.items())]
    write_if_changed(path, json.dumps(entries, indent=1) + "\n")
    return len(entries)
