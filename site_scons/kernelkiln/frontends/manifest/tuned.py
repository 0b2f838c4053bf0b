"""Tuning tables: for one kind of GPU, which instance serves which shape. They lie in a family's `tuned` folder."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
import tomlkit

from kernelkiln.base.errors import KilnError
from kernelkiln.base.toml import read_toml
from kernelkiln.frontends.manifest.axes import Space
from kernelkiln.frontends.manifest.expressions import as_cxx
from kernelkiln.frontends.manifest.models import Scalar
from kernelkiln.frontends.manifest.operator import Operator
from kernelkiln.model.arch import Target, is_same_chip

FOLDER = "tuned"
FORMAT = 1


class Row(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`shape` has the sizes and the axes that a call decides, and `use` has the tuned axes."""

    shape: dict[str, Scalar]
    use: dict[str, Scalar]
    microseconds: float = 0

    def labels(self, axes: Sequence[str]) -> tuple[str, ...]:
        values = self.shape | self.use
        return tuple(as_cxx(values[axis]) for axis in axes)


class TunedTable(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`arch` is the architecture whose code was timed on a GPU of this name and compute `capability`."""

    format: int
    gpu: str
    capability: int
    arch: str
    tolerance: float
    rows: list[Row]

    def applies_to(self, target: Target) -> bool:
        return self.arch == target.sm or is_same_chip(self.capability, target.number)


def table_path(family_folder: Path, gpu: str) -> Path:
    return family_folder / FOLDER / f"{re.sub(r'[^a-z0-9]+', '-', gpu.lower()).strip('-')}.toml"


def _inline(values: Mapping[str, Scalar]) -> str:
    return "{ " + ", ".join(f"{name} = {tomlkit.item(value).as_string()}" for name, value in values.items()) + " }"


def table_text(table: TunedTable) -> str:
    head = tomlkit.dumps({name: value for name, value in msgspec.structs.asdict(table).items() if name != "rows"})
    rows = "".join(
        f"  {{ shape = {_inline(row.shape)}, use = {_inline(row.use)}, microseconds = {row.microseconds:.1f} }},\n"
        for row in table.rows
    )
    return f"# Written by `kernelkiln tune`. Commit it.\n{head}rows = [\n{rows}]\n"


def _read_table(path: Path, shown: str) -> TunedTable:
    data = read_toml(path, shown)
    if isinstance(data.get("format"), int) and data["format"] > FORMAT:
        raise KilnError(f"{shown} is a tuning table of format {data['format']}; upgrade kernelkiln to read it")
    try:
        return msgspec.convert(data, TunedTable)
    except msgspec.ValidationError as error:
        raise KilnError(f"{shown} is no tuning table: {error}; remove it, and run `kernelkiln tune`") from None


def read_tables(folder: Path, shown: str, operator: Operator, space: Space) -> Iterator[tuple[TunedTable, str]]:
    """Each table with the rows that the manifest still has instances for, and a note if it has others."""
    points = None
    for path in sorted((folder / FOLDER).glob("*.[tT][oO][mM][lL]")):
        points = points or {tuple(as_cxx(value.label) for value in point) for point in space.points()}
        name = f"{shown}/{FOLDER}/{path.name}"
        table = _read_table(path, name)
        rows = [
            row
            for row in table.rows
            if (set(row.shape), set(row.use)) == ({*operator.fixed, *operator.sizes}, set(operator.tuned))
            and all(type(row.shape[size]) is int and 0 <= int(row.shape[size]) < 2**63 for size in operator.sizes)
            and row.labels(space.axes) in points
        ]
        stale = len(table.rows) - len(rows)
        note = f"{name}: {stale} of its rows no longer fit the manifest, and are not used; run `kernelkiln tune`"
        yield msgspec.structs.replace(table, rows=rows), note if stale else ""


class Winners:
    """Which points a target's tables keep. Where they have no row for a call's axes, the default stands in."""

    def __init__(self, tables: Sequence[TunedTable], operator: Operator, axes: Sequence[str]) -> None:
        rows = [row for table in tables for row in table.rows]
        self._axes, self._operator = axes, operator
        self._kept = {row.labels(axes) for row in rows}
        self._tuned_for = {row.labels(operator.fixed) for row in rows}

    def keeps(self, labels: Sequence[Scalar], precompiled: bool) -> bool:
        values, operator = dict(zip(self._axes, map(as_cxx, labels), strict=True)), self._operator
        if tuple(values[axis] for axis in operator.fixed) in self._tuned_for:
            return tuple(values.values()) in self._kept
        return precompiled and all(values[axis] == as_cxx(operator.defaults[axis]) for axis in operator.tuned)
