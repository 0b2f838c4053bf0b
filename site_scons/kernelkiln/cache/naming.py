"""Which folders an object may name. Each becomes an input, which holds elsewhere only if the root is relocatable."""

import re
from collections.abc import Collection

from kernelkiln.cache.inputs import WORKING_FOLDER, InputStates, Naming
from kernelkiln.model.observation import Observation, Seen
from kernelkiln.model.path_use import PathUse

# After preprocessing, only these can still tell code its file or its line.
ASKS_FOR_FILE = re.compile(r"__builtin_(?:FILE|source_location)")
ASKS_FOR_POSITION = re.compile(r"__builtin_(?:LINE|COLUMN|FILE|source_location)")


def named_by_flags(states: InputStates, use: PathUse, roots: Collection[str]) -> dict[str, str]:
    """For a compile that has read files by the folders of these `roots`."""
    inputs = states.naming(roots, Naming.LITERAL) if use.has_other_tables else {}
    if use.has_host_debug_information:
        inputs |= states.naming([*roots, WORKING_FOLDER], Naming.DEBUG)
    if use.has_device_debug_information:
        inputs |= states.naming([*roots, WORKING_FOLDER], Naming.LITERAL)
    return inputs


def named_by_whole_compile(states: InputStates, use: PathUse, observed: Observation) -> dict[str, str]:
    """Nobody has seen its text, and an object need not hold `__FILE__` as one string. So it may name any it read."""
    roots = states.paths.roots_of(map(states.paths.portable, observed.names(Seen.READ)))
    return states.naming(roots, Naming.MACRO) | named_by_flags(states, use, roots)


def named_in_object(states: InputStates, data: bytes) -> dict[str, str]:
    return states.naming(states.paths.roots_in(data), Naming.LITERAL)
