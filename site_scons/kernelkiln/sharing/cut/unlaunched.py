"""Kernels that are instantiated and never launched, as in a branch that the host compiler removes.

Plain nvcc keeps them, so none is dropped. But no relocation says whose text instantiated one.
"""

import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from kernelkiln.compilers.gcc.mangling import read_name

_SWITCH = re.compile(r"Lb[01]E")


def _common_start(first: str, second: str) -> int:
    """Names run to thousands of characters, so their first difference is found by halving."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


def _likeness(first: str, second: str) -> tuple[int, int]:
    """A branch that is never taken mostly differs from the taken one in a switch, or in a late template argument."""
    return _common_start(_SWITCH.sub("", first), _SWITCH.sub("", second)), _common_start(first, second)


def with_unlaunched(
    kernels: set[str], launched: Sequence[set[str]], launched_before_optimising: Callable[[], list[set[str]] | None]
) -> list[set[str]]:
    """Each member's kernels. `launched_before_optimising` takes another host compile, and gives None if that is dear.

    A kernel that is still without a member goes to those that launch the instance of its template that is most like it.
    If there is none, as when a header instantiates it, it goes to all.
    """
    instances = Counter(read_name(kernel).path for kernel in kernels)
    if any(instances[read_name(kernel).path] > 1 for kernel in kernels.difference(*launched)):
        launched = [own | more for own, more in zip(launched, launched_before_optimising() or launched, strict=True)]
    holders: dict[tuple[str, ...], dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for position, names in enumerate(launched):
        for name in names:
            holders[read_name(name).path][name].add(position)
    found = [set(names) for names in launched]
    for kernel in kernels.difference(*launched):
        siblings = holders[read_name(kernel).path]
        scores = {name: _likeness(name, kernel) for name in siblings}
        best = max(scores.values(), default=None)
        likely = {position for name, score in scores.items() if score == best for position in siblings[name]}
        for position in likely or range(len(found)):
            found[position].add(kernel)
    return found
