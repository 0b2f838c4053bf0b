"""An nvcc command that compiles and links in one step, as compiles that can be served and a link of their objects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kernelkiln.compilers.arguments import OPERAND, Flag, given, has, words_of
from kernelkiln.compilers.nvcc import flags
from kernelkiln.frontends.commands.command import CompileCommand, read_compile
from kernelkiln.frontends.commands.invocation import Invocation

_ONLY_FOR_THE_LINK = ("-shared", "-link", "-l", "-L", "-Xlinker", "-Xnvlink", "-cudart", "-cudadevrt", "-nodlink")
_LINKED_SUFFIXES = (".o", ".a", ".so")


@dataclass(frozen=True)
class OneStep:
    """The link always runs, so nothing need be known of what it reads."""

    compiles: Sequence[CompileCommand]
    parsed: Sequence[Flag]

    def link_words(self, objects: Sequence[str]) -> list[str]:
        """With an object in place of each source."""
        made = dict(zip((command.source for command in self.compiles), objects, strict=True))
        words: list[str] = []
        for flag in self.parsed:
            if flag.name == OPERAND:
                words.append(made.get(flag.words[0], flag.words[0]))
            elif flag.name != "-x":
                words += flag.words
        return words


def read_one_step(invocation: Invocation, environ: Mapping[str, str]) -> OneStep | None:
    """None unless it is such a command, with no other sources than CUDA files. Raises `NotServed` as they would."""
    parsed = invocation.opened
    others = [name for name in flags.OTHER_PRODUCT_FLAGS if name not in _ONLY_FOR_THE_LINK]
    if not invocation.is_nvcc or has(parsed, "-c", "-dc", "-dw", *others, *flags.DEPFILE_FLAGS):
        return None
    operands = given(parsed, OPERAND)
    sources = [name for name in operands if flags.language_of(name, parsed) == "cu"]
    are_linked = (name in sources or name.endswith(_LINKED_SUFFIXES) for name in operands)
    if not sources or not all(are_linked) or len(set(sources)) < len(sources):
        return None
    if has(invocation.with_variables(environ), "-x") != has(parsed, "-x"):
        return None
    shared = words_of(flag for flag in parsed if flag.name not in (OPERAND, "-o", *_ONLY_FOR_THE_LINK))
    output = "".join(given(parsed, "-o")[-1:]) or "a.out"
    commands = ([invocation.words[0], *shared, "-c", source, "-o", output] for source in sources)
    compiles = (read_compile(Invocation(invocation.cwd, each, "nvcc"), environ) for each in commands)
    return OneStep([replace(each, is_program=len(sources) == 1) for each in compiles], parsed)
