"""Links that take in lazy files. Any other of their inputs may be handed one of those kernels.

An object that the run has compiled calls the runtime already. The linker's `--wrap` does the same for the rest: earlier
objects, code for link-time optimisation, and a source on the link's own command line.
"""

import contextlib
import mmap
from collections.abc import Iterable
from pathlib import Path

from kernelkiln.compilers.arguments import has, words_of
from kernelkiln.compilers.gcc.linking import library_candidates
from kernelkiln.frontends.commands.invocation import Invocation, is_ordinary_file
from kernelkiln.sharing.lazy.embedding import is_lazy

_MAKES_NO_PROGRAM = ("-c", "-dc", "-dw", "-S", "-r", "-lib", "-dlink", "-fsyntax-only", "-ptx", "-cubin", "-fatbin")


def _holds_lazy_file(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError), path.open("rb") as stream:  # noqa: SIM117
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return is_lazy(data)
    return False


def is_link(invocation: Invocation) -> bool:
    is_archiver = invocation.words[0].endswith("ar")
    return not (is_archiver or invocation.compiles_nothing or has(invocation.opened, *_MAKES_NO_PROGRAM))


def has_lazy_input(link: Invocation) -> bool:
    paths = (Path(link.cwd, name) for name in library_candidates(words_of(link.opened)))
    return any(is_ordinary_file(path) and _holds_lazy_file(path) for path in paths)


def wrapping_words(link: Invocation, runtime: Path, hooks: Iterable[str]) -> list[str]:
    options = ",".join([str(runtime), *(f"--wrap={name}" for name in hooks)])
    return ["-Xlinker", options] if link.is_nvcc else [f"-Wl,{options}"]
