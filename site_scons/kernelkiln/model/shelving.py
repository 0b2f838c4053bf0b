"""Where a worker finds the results of earlier steps, and what it must know to name its own."""

import os
from collections.abc import Sequence
from typing import NamedTuple

# A worker's lines: it asks for these steps of the remote store, and it has kept this one.
FETCH_PREFIX, KEPT_PREFIX = "kernelkiln-fetch ", "kernelkiln-kept "
# The line that it gets when what it asked for has arrived, or will not.
FETCHED = "fetched\n"
STEP_SUFFIX = ".step"


class Shelving(NamedTuple):
    """Steps are looked for in the `folders`, and in none if that is empty. `compilers` stands in every key.

    Code `heeds_positions` if lines and file names reach its object, as under `-g`. What was cut from a unit of more
    than `most_members` is not used. A compile waits for a twin that holds its lock in `twin_folder`.
    """

    folders: Sequence[str] = ()
    writable_folder: str = ""
    has_remote: bool = False
    compilers: str = ""
    heeds_positions: bool = False
    most_members: int = 1
    twin_folder: str = ""


def step_path(folder: str | os.PathLike[str], key: str) -> str:
    return os.path.join(folder, key[:2], key + STEP_SUFFIX)
