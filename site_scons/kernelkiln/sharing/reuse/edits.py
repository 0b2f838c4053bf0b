"""What a file's last compile on this machine leaves for the next, in case only the bodies of kernels are edited.

Both are hints. Whatever they lead to is still found under the bytes that its tools are given.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kernelkiln.base.files import digest
from kernelkiln.compilers.nvcc.listing import Step
from kernelkiln.model.action import Action
from kernelkiln.sharing.kernel_bodies import digest_of_code, kernel_bodies

# After a front end that takes less, an edit is quick anyway.
LEAST_SECONDS = 2
_LIST_OF_ARCHITECTURES = "-D__CUDA_ARCH_LIST__"


class LastPass(NamedTuple):
    """One cicc's. Its `outline` is the action without any body, and the whole would take so many `seconds`.

    It has a digest of each of the `bodies`, and either the `layout` of its pieces or perhaps `why_whole`.
    """

    outline: str
    bodies: Sequence[str]
    seconds: float
    layout: Sequence[Sequence[tuple[int, int | None]]]
    why_whole: str


def lineage(name: object, preprocessor: Step, host_text: str) -> Action | None:
    """The same before and after such an edit, which therefore keeps its module id. None if there is no kernel."""
    parts, done = [], 0
    for body in kernel_bodies(host_text):
        parts.append(host_text[done : body.start])
        done = body.end
    if not parts:
        return None
    flags = [word for word in preprocessor.command[:-3] if not word.startswith(_LIST_OF_ARCHITECTURES)]
    outline = digest_of_code("".join([*parts, host_text[done:]]))
    return Action([flags], {"file": digest(name), "outline": outline}, ["module id"])
