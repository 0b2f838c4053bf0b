"""What earlier compiles taught: their costs, and which instances cannot share a unit."""

import json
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


@dataclass
class Learned:
    """`samples` are keyed `library/family@arch@toolkit`. Instances, by their keys, fuse only within a cohort."""

    samples: dict[str, list[Sample]] = field(default_factory=dict)
    cohorts: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, committed: bool = False) -> "Learned":
        """A damaged file is an error only if it is `committed`: ours are learned again."""
        if not path.exists():
            return cls()
        try:
            data = msgspec.json.decode(read_text(path, 64 * MIB), type=_File)
            if data.format != FORMAT:
                raise KilnError(f"it is in format {data.format}, which needs a newer kernelkiln")
        except (KilnError, msgspec.DecodeError, RecursionError) as error:
            if committed:
                raise KilnError(f"{path}: {error}. Delete it, or write it again with `kernelkiln costs`") from None
            return cls()
        return cls({key: [Sample(*row) for row in rows] for key, rows in data.samples.items()}, data.cohorts)

    def update(self, newer: "Learned") -> None:
        for key, samples in newer.samples.items():
            older = [sample for sample in self.samples.get(key, ()) if sample not in samples]
            self.samples[key] = remember(older, samples)
        self.cohorts.update(newer.cohorts)

    def write(self, path: Path) -> None:
        def table(entries: dict[str, object]) -> str:
            rows = ",\n".join(f"    {json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries))
            return "{\n" + rows + "\n  }" if entries else "{}"

        samples, cohorts = table(dict(self.samples)), table(dict(self.cohorts))
        write_atomic(path, f'{{\n  "format": {FORMAT},\n  "samples": {samples},\n  "cohorts": {cohorts}\n}}\n')

    def add_to(self, path: Path) -> None:
        """Merge into a file that other builds write too."""
        if not self.samples and not self.cohorts:
            return
        from filelock import FileLock

        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock"), timeout=10, mode=0o666):
            merged = Learned.read(path)
            merged.update(self)
            merged.write(path)
