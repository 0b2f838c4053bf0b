"""What an object was made from. SCons writes its own records only at exit, so a kill would forget every object."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

FORMAT: Literal[2] = 2
Hex = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{8,64}$")]


class Receipt(msgspec.Struct, frozen=True, kw_only=True):
    """The record of one object.

    `parts` are digests of what makes up `recipe`, and `members` has its one item's name and key. `inputs` is the key of
    a set that many objects may share, and `own_inputs` has the source. An object that was cut from a fused unit has
    that `unit`'s digest and size. Its device code was made in so many `pieces`.
    """

    format: Literal[2]
    recipe: Hex
    parts: dict[str, str]
    arch: str
    members: Annotated[dict[str, str], msgspec.Meta(min_length=1, max_length=1)]
    inputs: Hex
    own_inputs: dict[str, str] = {}
    unit: str = ""
    unit_size: int = 1
    pieces: int = 1
    sha256: Hex
    size_bytes: int
    seconds: float
    peak_bytes: int
    mtime_ns: int = 0

    @property
    def name(self) -> str:
        return next(iter(self.members))

    @property
    def is_plain(self) -> bool:
        """Whether the compilers were given the whole file and nothing else, as under plain nvcc."""
        return not self.unit and self.pieces == 1


@dataclass(frozen=True)
class Stored:
    """A receipt, with its object and its log beside it."""

    receipt: Receipt
    path: Path

    @property
    def object(self) -> Path:
        return self.path.with_suffix(".o")

    @property
    def log(self) -> Path:
        return self.path.with_suffix(".log")
