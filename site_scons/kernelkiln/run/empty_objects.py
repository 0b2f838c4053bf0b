"""Build folders of format 1, in which one object held a whole fused unit and its neighbours' were empty.

Their depfiles name each other's objects, so Ninja and Make compile all of a unit again as soon as one is due. Only a
Make that is told to skip its depfiles, as by CMake's `/fast` targets, would link a new object beside an empty one.
"""

import contextlib
import os
from pathlib import Path

from kernelkiln.compilers.gcc.depfile import read_inputs
from kernelkiln.frontends.commands.invocation import is_ordinary_file

# Neighbours stand in those depfiles behind this second name of the root folder.
_SECOND_NAME = "/proc/self/root"


def _neighbours(depfile: Path) -> list[str]:
    names = (path.removeprefix(_SECOND_NAME) for path in read_inputs([str(depfile)]) if path.startswith(_SECOND_NAME))
    return [name for name in names if name.endswith(".o")]


def remove_empty_neighbours(depfile: Path) -> None:
    """Before a depfile is replaced, remove the objects that are only right together with its old object."""
    with contextlib.suppress(OSError):
        for neighbour in _neighbours(depfile) if is_ordinary_file(depfile) else ():
            with contextlib.suppress(OSError):
                if _neighbours(Path(f"{neighbour}.d")):
                    os.unlink(neighbour)
