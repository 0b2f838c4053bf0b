"""What a worker measures of a compile."""

import enum
import os
from typing import NamedTuple


class Included(NamedTuple):
    """A header, and the project's own header that includes it. That is empty if the source or a flag does."""

    header: str
    includer: str = ""


class IncludeLine(NamedTuple):
    """Where a header is included. `member` is set if `path` is that member's source.

    `line` is 0 if no `#include` there spells the header's name. Generated code has no `path`.
    """

    header: str
    path: str = ""
    line: int = 0
    member: int | None = None


def is_same_header(one: str, other: str) -> bool:
    """Whether two names, each from some include folder, can mean one file."""
    shorter, longer = sorted((f"/{os.path.normpath(name).lstrip('./')}" for name in (one, other)), key=len)
    return longer.endswith(shorter)


class Timed(NamedTuple):
    """One step that ran, by its `load`'s name. `arch` is empty for the host. `member` is None if it served all.

    `headers` are those that a front end took longest over, with the seconds, and `includes` says where they are
    included. Pieces are numbered from 1. A step that ran on a farm names its `worker`. The seconds in its queue and in
    transfers are not among its own.
    """

    load: str
    member: int | None
    began: float
    ended: float
    arch: str = ""
    headers: tuple[tuple[str, float], ...] = ()
    piece: int = 0
    worker: str = ""
    queued_seconds: float = 0.0
    transfer_seconds: float = 0.0
    includes: tuple[IncludeLine, ...] = ()

    @property
    def seconds(self) -> float:
        return self.ended - self.began


class Traced(str, enum.Enum):
    """What nvcc's time trace tells the seconds of."""

    HEADER = "header"
    TEMPLATE = "template"
    # Without the other templates that it instantiates.
    TEMPLATE_ITSELF = "template itself"
    OPTIMISED = "optimised"
    ASSEMBLED = "assembled"
    # All of cicc's optimiser, without the writing of the trace that follows it.
    OPTIMISER = "optimiser"


Trace = dict[str, dict[str, float]]
"""Seconds by the value of a `Traced`, and then by name."""

# In place of a load: a whole compile that its pieces have overtaken, or pieces that it has overtaken.
OVERTAKEN = "overtaken cicc"
# These stand for a header's name: nvcc includes `cuda_runtime.h` in every file.
OWN_TEXT, ALWAYS_INCLUDED, OTHER_HEADERS = "", "cuda_runtime.h", "other headers"
