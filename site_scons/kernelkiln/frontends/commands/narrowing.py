"""`arch=` for another tool's commands: of the targets that each asks for, only those that some GPUs need."""

import contextlib
import functools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelkiln.base.errors import KilnError
from kernelkiln.base.tools import tool_output
from kernelkiln.compilers.arguments import Flag, has, words_of
from kernelkiln.compilers.gcc.host import NVCC_FLAG_VARIABLES
from kernelkiln.compilers.nvcc import flags
from kernelkiln.compilers.nvcc.codes import Code, codes_in
from kernelkiln.frontends.commands.invocation import Invocation
from kernelkiln.model.arch import Target, best_for, depends_on_toolkit
from kernelkiln.toolkits.dry_runs import targets_of_nvcc
from kernelkiln.toolkits.toolkit import parse_release

_CLANGS_TARGET = re.compile(r"--(?:cuda-gpu|offload)-arch=(sm_\w+(?:,sm_\w+)*)")
_CLANGS_LATER_LINK = ("-fgpu-rdc", "-fcuda-rdc")


class Narrowed(NamedTuple):
    """A command with fewer targets. `variables` are those of its environment that named some."""

    words: tuple[str, ...]
    variables: Mapping[str, str]


class NoneFits(Exception):
    """None of a command's targets runs on the GPUs."""

    def __init__(self, codes: Sequence[Code]) -> None:
        self.names = list(dict.fromkeys(code.name for code in codes))


def needed_codes(codes: Sequence[Code], gpus: Sequence[Target], is_linked_later: bool, cuda: str = "") -> list[Code]:
    """Raises `NoneFits`. A kept pass keeps its PTX, which takes no time to make, and a lone target stays whole.

    A later device link may take any code that fits, so then all of that is kept. `cuda` is nvcc's version.
    """
    targets = {code.target for code in codes}
    if is_linked_later:
        kept = {target for target in targets if any(target.fit(gpu.number, cuda) for gpu in gpus)}
    else:
        best = [best_for(gpu.number, targets, cuda) for gpu in gpus]
        best += (best_for(gpu.number, [target for target in targets if target.ptx], cuda) for gpu in gpus if gpu.ptx)
        kept = set(filter(None, best))
    if codes and not kept:
        raise NoneFits(codes)
    if len({target.number for target in targets}) == 1 and sum(target.cubin for target in targets) <= 1:
        return list(codes)
    passes = {code.virtual for code in codes if code.target in kept}
    return [code for code in codes if code.target in kept or (code.name in passes and code.virtual == code.name)]


def _is_linked_later(parsed: Sequence[Flag], codes: Sequence[Code]) -> bool:
    is_for_lto = any(code.name.startswith("lto_") for code in codes)
    return is_for_lto or has(parsed, "-dlink") or flags.is_relocatable(parsed)


def _without_targets(parsed: Sequence[Flag]) -> list[str]:
    return words_of(flag for flag in parsed if flag.name not in flags.TARGET_FLAGS)


class Narrowing:
    """For these GPUs, each named by a target. Narrowing a command again changes nothing."""

    def __init__(self, gpus: Sequence[Target]) -> None:
        self.gpus = gpus
        self._cubins: dict[object, list[str]] = {}
        self._versions: dict[object, str] = {}

    def __str__(self) -> str:
        return " and ".join(dict.fromkeys(f"sm_{gpu.number}" for gpu in self.gpus))

    def _every_cubin(self, invocation: Invocation, environ: Mapping[str, str], keyword: str) -> list[str]:
        question = invocation.words[0], invocation.cwd, environ.get("PATH"), keyword
        if question not in self._cubins:
            bare = {name: text for name, text in environ.items() if name not in NVCC_FLAG_VARIABLES}
            targets = targets_of_nvcc([invocation.words[0], f"-arch={keyword}"], Path(invocation.cwd), bare)
            self._cubins[question] = [target.sm for target in targets if target.cubin]
        return self._cubins[question]

    def _version(self, invocation: Invocation, environ: Mapping[str, str]) -> str:
        """nvcc is asked only if the answer matters for one of the GPUs."""
        if not any(depends_on_toolkit(gpu.number) for gpu in self.gpus):
            return ""
        if (question := (invocation.words[0], invocation.cwd, environ.get("PATH"))) not in self._versions:
            said = tool_output([invocation.words[0], "--version"], environ, Path(invocation.cwd))
            self._versions[question] = parse_release(said) or ""
        return self._versions[question]

    def _of_nvcc(self, invocation: Invocation, environ: Mapping[str, str]) -> Narrowed | None:
        whole = invocation.with_variables(environ)
        codes = codes_in(whole, functools.partial(self._every_cubin, invocation, environ))
        # nvcc takes `-dlto` beside `-gencode` only in a link.
        asks_for_lto = has(invocation.parsed, "-dlto") and has(whole, "-c", "-dc")
        if asks_for_lto:
            codes = [Code(code.virtual, code.name.replace("sm_", "lto_")) for code in codes]
        kept = needed_codes(codes, self.gpus, _is_linked_later(whole, codes), self._version(invocation, environ))
        if kept == codes:
            return None
        variables = {}
        for name in NVCC_FLAG_VARIABLES:
            parsed = flags.parse(flags.split_variable(environ.get(name, "")))
            if has(parsed, "-optf"):
                raise KilnError(f"{name} names an options file")
            if has(parsed, *flags.TARGET_FLAGS):
                variables[name] = " ".join(_without_targets(parsed))
        words = [invocation.words[0], *(word for code in kept for word in code.words)]
        for flag in (flag for flag in invocation.parsed if not (asks_for_lto and flag.name == "-dlto")):
            inner = invocation.open([flag])
            words += _without_targets(inner) if has(inner, *flags.TARGET_FLAGS) else flag.words
        return Narrowed(tuple(words), variables)

    def _of_clang(self, invocation: Invocation) -> Narrowed | None:
        words = words_of(invocation.opened)
        names = [name for word in words if (found := _CLANGS_TARGET.fullmatch(word)) for name in found[1].split(",")]
        codes = [Code(name, name) for name in dict.fromkeys(names)]
        if any(word.startswith(("--no-cuda-gpu-arch", "--no-offload-arch")) for word in words):
            raise KilnError("it uses --no-offload-arch or --no-cuda-gpu-arch")
        kept = needed_codes(codes, self.gpus, any(word in _CLANGS_LATER_LINK for word in words))
        if kept == codes:
            return None
        others = (word for word in words if not _CLANGS_TARGET.fullmatch(word))
        return Narrowed((invocation.words[0], *(f"--cuda-gpu-arch={code.name}" for code in kept), *others), {})

    def of(self, invocation: Invocation, environ: Mapping[str, str]) -> Narrowed | None:
        """None if there is nothing to leave out. Raises `NoneFits`, or `KilnError` if its targets cannot be told."""
        if invocation.compiles_nothing:
            return None
        if invocation.is_nvcc:
            return None if "native" in flags.values(invocation.opened, "-arch") else self._of_nvcc(invocation, environ)
        is_clang = "clang" in os.path.basename(invocation.program)
        return self._of_clang(invocation) if is_clang and invocation.is_for_gpus else None

    def foreseen(self, invocation: Invocation, environ: Mapping[str, str]) -> Invocation:
        """A command of the build's graph, as it will be asked for."""
        with contextlib.suppress(NoneFits, KilnError, OSError, ValueError):
            if narrowed := self.of(invocation, environ):
                return invocation.with_words(narrowed.words)
        return invocation
