"""The alignment of dynamic shared memory, which is one for a whole translation unit."""

import re
from collections.abc import Sequence

from kernelkiln.sharing.fusing.shared_text import SharedText

_NUMBER = re.compile(r"[\s(]*(\d+)[uUlL]*\s*\)")
# cicc gives dynamic shared memory at least this alignment.
_LEAST_ALIGNMENT_BYTES = 16


def has_one_alignment(array: str, texts: Sequence[SharedText]) -> bool:
    """Whether all declarations of this dynamic shared memory agree. The first that is instantiated counts for all."""
    found = set[int | None]()
    for text in texts:
        for place in text.places(array):
            statement = text.lead(place) + text.rest(place)
            if "extern" in statement and "shared" in statement:
                numbers = [_NUMBER.match(part) for part in re.split(r"aligned(?:__)?|alignas", statement)[1:]]
                found.add(max([_LEAST_ALIGNMENT_BYTES, *(int(n[1]) for n in numbers if n)]) if all(numbers) else None)
    return len(found) == 1 and None not in found
