"""What an object was made from. SCons writes its own records only at exit, so a kill would forget every object."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from kernelkiln.base.files import digest, read_state, write_atomic, write_state
from kernelkiln.store.inputs import Inputs

FORMAT: Literal[1] = 1
Hex = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{8,64}$")]


class Receipt(msgspec.Struct, frozen=True, kw_only=True):
    """The record of one compiled unit.

    `parts` are digests of what makes up `recipe`, `members` go from name to key, and `inputs` names a set of files.
    """

    format: Literal[1]
    recipe: Hex
    parts: dict[str, str]
    arch: str
    members: dict[str, str]
    inputs: Hex
    sha256: Hex
    size_bytes: int
    seconds: float
    peak_bytes: int
    mtime_ns: int = 0

    @property
    def identity(self) -> str:
        return digest(self.recipe, sorted(self.members.items()), self.inputs)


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

    def read_log(self) -> str:
        try:
            return self.log.read_text(errors="replace")
        except OSError:
            return ""

    def write(self, log: str) -> None:
        write_atomic(self.log, log)
        write_atomic(self.path, msgspec.json.encode(self.receipt))

    def remove(self) -> None:
        for path in (self.object, self.path, self.log):
            path.unlink(missing_ok=True)

    def object_is_untouched(self) -> bool:
        try:
            status = os.stat(str(self.path).removesuffix("json") + "o")
        except OSError:
            return False
        return (status.st_size, status.st_mtime_ns) == (self.receipt.size_bytes, self.receipt.mtime_ns)


_DECODER = msgspec.json.Decoder(Receipt)


def read_receipts(folder: Path) -> list[Stored]:
    """Those that are whole and of our format."""
    try:
        names = sorted(name for name in os.listdir(folder) if name.endswith(".json"))
    except OSError:
        return []
    found = []
    for name in names:
        path = folder / name
        try:
            found.append(Stored(_DECODER.decode(path.read_bytes()), path))
        except (OSError, ValueError, msgspec.DecodeError):
            continue
    return found


def inputs_identity(inputs: Inputs) -> str:
    return digest(sorted(inputs.items()))


class InputSets:
    """The sets of files that units read. Units of a group read the same hundreds, so each set is stored once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._read: dict[str, Inputs | None] = {}

    def get(self, identity: str) -> Inputs | None:
        if identity not in self._read:
            files = read_state(self.folder / f"{identity}.json", FORMAT).get("files")
            self._read[identity] = files if isinstance(files, dict) and inputs_identity(files) == identity else None
        return self._read[identity]

    def put(self, inputs: Inputs) -> str:
        identity = inputs_identity(inputs)
        path = self.folder / f"{identity}.json"
        if self.get(identity) is None or not path.exists():
            write_state(path, FORMAT, files=inputs)
            self._read[identity] = inputs
        return identity
