"""Links with the CUDA runtime. Any of their inputs may be handed a kernel of a lazy file.

An object that the run has compiled calls our runtime already. The linker's `--wrap` does the same for the rest: earlier
objects, code for link-time optimisation, and a source on the link's own command line.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from kernelkiln.compilers.arguments import given, has, words_of
from kernelkiln.compilers.gcc.linking import library_candidates
from kernelkiln.frontends.commands.invocation import Invocation, is_ordinary_file

_MAKES_NO_PROGRAM = ("-c", "-dc", "-dw", "-S", "-r", "-lib", "-dlink", "-fsyntax-only", "-ptx", "-cubin", "-fatbin")
_CUDA_RUNTIME = re.compile(r"(?:-l ?|lib)cudart(?:_static)?(?:\.so[.\d]*|\.a)?(?![^ ,])")
_OWN_WRAPPER = re.compile(r"-wrap[ =,](?:-Xlinker )?cuda")


def _machine_of(path: Path) -> int | None:
    with path.open("rb") as stream:
        header = stream.read(20)
    return int.from_bytes(header[18:], "little") if header.startswith(b"\x7fELF") else None


def may_be_wrapped(link: Invocation, machine: int) -> bool:
    """Whether it links CUDA's runtime for this `machine`, and wraps none of its functions itself."""
    if link.words[0].endswith("ar") or link.compiles_nothing or has(link.opened, *_MAKES_NO_PROGRAM):
        return False
    words = words_of(link.opened)
    has_runtime = _CUDA_RUNTIME.search(" ".join(words)) or (
        link.is_nvcc and "none" not in given(link.opened, "-cudart")
    )
    if not has_runtime or _OWN_WRAPPER.search(" ".join(words)):
        return False
    paths = (Path(link.cwd, name) for name in library_candidates(words))
    return set(map(_machine_of, filter(is_ordinary_file, paths))) - {None} == {machine}


def wrapping_words(link: Invocation, runtime: Path, hooks: Iterable[str]) -> list[str]:
    options = ",".join([str(runtime), *(f"--wrap={name}" for name in hooks)])
    return ["-Xlinker", options] if link.is_nvcc else [f"-Wl,{options}"]
