"""What could make a kernel mean something else in a piece than in the whole. Each check raises `NotDivisible`."""

from collections import Counter
from collections.abc import Callable, Sequence

from kernelkiln.compilers.gcc.mangling import read_name
from kernelkiln.compilers.nvcc.ptx import Module
from kernelkiln.sharing.cut.account import short
from kernelkiln.sharing.cut.objections import has_one_alignment
from kernelkiln.sharing.fusing.headers import counting_friend_in
from kernelkiln.sharing.fusing.shared_text import SharedText
from kernelkiln.sharing.pieces.merging import LITERALS, NotDivisible


def check_text(text: SharedText) -> None:
    if friend := counting_friend_in(text):
        raise NotDivisible(f"the friend '{friend}' may count what its kernels instantiate")
    for pattern in LITERALS:
        if found := pattern.search(text.code):
            raise NotDivisible(f"it has the name '{found[0]}', which cicc uses too")


def check_statics(statics: Sequence[Sequence[str]]) -> None:
    """These are each piece's. An optimiser takes the code of its own piece for all that uses one."""
    for name, pieces in sorted(Counter(name for each in statics for name in each).items()):
        if pieces > 1:
            raise NotDivisible(f"kernels of several pieces use a static variable of {short(name)}")


def check_dynamic_shared_memory(modules: Sequence[Module], text: Callable[[], SharedText]) -> None:
    """The declaration that is instantiated first decides an array's alignment, in the whole as in its own piece.

    So it is enough if every piece shows that alignment, since all must then agree.
    """
    for name, pieces in sorted(Counter(name for module in modules for name in module.dynamic_shared).items()):
        if pieces < len(modules) and not has_one_alignment(read_name(name).path[-1], [text()]):
            raise NotDivisible(f"the alignment of the shared memory {short(name)} depends on which kernel is first")
