"""What an object was made from. SCons writes its own records only at exit, so a kill would forget every object."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from kernelkiln.base.files import digest

FORMAT: Literal[2] = 2
Hex = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{8,64}$")]


class Receipt(msgspec.Struct, frozen=True, kw_only=True):
    """The record of one object.

    `parts` are digests of what makes up `recipe`, and `members` has its item's name and key. Format 1 could have
    several members, and such an object is never used. `inputs` names a set of files that many objects may have read,
    and `own_inputs` are the rest. An object that was cut from a fused unit has that `unit`'s digest and size.
    """

    format: Literal[1, 2]
    recipe: Hex
    parts: dict[str, str]
    arch: str
    members: dict[str, str]
    inputs: Hex
    own_inputs: dict[str, str] = {}
    unit: str = ""
    unit_size: int = 1
    sha256: Hex
    size_bytes: int
    seconds: float
    peak_bytes: int
    mtime_ns: int = 0

    @property
    def identity(self) -> str:
        more = [sorted(self.own_inputs.items()), self.unit] if self.format > 1 else []
        return digest(self.recipe, sorted(self.members.items()), self.inputs, *more)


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
