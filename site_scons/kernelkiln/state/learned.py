"""What earlier compiles taught: their costs, and which instances cannot share a unit."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import read_text, write_atomic
from kernelkiln.base.quantities import MIB
from kernelkiln.plan.costs import Sample, remember

FORMAT = 1
COSTS_FILE = "costs-v1.json"
COMMITTED_FILE = "kernelkiln-costs.json"
_Count = Annotated[int, msgspec.Meta(ge=1, le=2**50)]


class _File(msgspec.Struct):
    format: int
    samples: dict[str, list[tuple[_Count, Annotated[float, msgspec.Meta(gt=0, le=1e7)], _Count]]] = {}
    cohorts: dict[str, str] = {}
    own_shares: dict[str, Annotated[float, msgspec.Meta(ge=0, le=1)]] = {}
    killed_at: dict[str, tuple[_Count, int]] = {}
    refusals: dict[str, str] = {}


@dataclass
class Learned:
    """Measured compiles, keyed `library/family@arch@toolkit`, and the cohorts within which items, by their keys, fuse.

    `own_shares` say how much of a key's last sample went into its members' own kernels. `killed_at` has the
    members and the bytes of a compile that was killed, until one ends. `refusals` say why each cohort stays apart.
    """

    samples: dict[str, list[Sample]] = field(default_factory=dict)
    cohorts: dict[str, str] = field(default_factory=dict)
    own_shares: dict[str, float] = field(default_factory=dict)
    killed_at: dict[str, tuple[int, int]] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, committed: bool = False) -> "Learned":
        """A damaged file is an error only if it is `committed`: ours are learned again."""
        if not path.exists():
            return cls()
        try:
            return cls.decode(read_text(path, 64 * MIB) if committed else path.read_bytes())
        except (KilnError, OSError) as error:
            if committed:
                raise KilnError(f"{path}: {error}. Delete it, or write it again with `kernelkiln costs`") from None
            return cls()

    @classmethod
    def decode(cls, text: str | bytes) -> "Learned":
        try:
            data = msgspec.json.decode(text, type=_File)
        except (msgspec.DecodeError, RecursionError) as error:
            raise KilnError(str(error)) from None
        if data.format != FORMAT:
            raise KilnError(f"it is in format {data.format}, which needs a newer kernelkiln")
        samples = {key: [Sample(*row) for row in rows] for key, rows in data.samples.items()}
        return cls(samples, data.cohorts, data.own_shares, data.killed_at, data.refusals)

    def encode(self, most_entries: int) -> bytes:
        """With the newest entries of each table."""
        tables = {name: dict(list(table.items())[-most_entries:]) for name, table in vars(self).items()}
        return json.dumps({"format": FORMAT, **tables}).encode()

    def under(self, better: "Learned") -> "Learned":
        """With what `better` has in place of its own, key by key."""
        return Learned(**{name: table | getattr(better, name) for name, table in vars(self).items()})

    def update(self, newer: "Learned") -> None:
        for key, samples in newer.samples.items():
            older = [sample for sample in self.samples.pop(key, ()) if sample not in samples]
            self.samples[key] = remember(older, samples)
        self.cohorts.update(newer.cohorts)
        self.own_shares.update(newer.own_shares)
        self.killed_at.update(newer.killed_at)
        self.refusals.update(newer.refusals)

    def write(self, path: Path) -> None:
        def table(entries: dict[str, object]) -> str:
            rows = ",\n".join(f"    {json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries))
            return "{\n" + rows + "\n  }" if entries else "{}"

        tables = "".join(f',\n  "{name}": {table(entries)}' for name, entries in vars(self).items())
        write_atomic(path, f'{{\n  "format": {FORMAT}{tables}\n}}\n')

    def add_to(self, path: Path) -> None:
        """Merge into a file that other builds write too. If two do so at once, one's news is learned again later."""
        if self != Learned():
            merged = Learned.read(path)
            merged.update(self)
            merged.write(path)


def read_learned(root: Path, own_files: Iterable[Path]) -> Learned:
    """What this machine measured replaces what the project committed, key by key."""
    learned, own = Learned.read(root / COMMITTED_FILE, committed=True), Learned()
    for path in own_files:
        own.update(Learned.read(path))
    return learned.under(own)
