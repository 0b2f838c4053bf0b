"""The shapes to tune on: from a usage log, a CSV file with a heading, or lines of `name=value`."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path

from kernelkiln.base.errors import KilnError, suggest
from kernelkiln.base.files import read_text
from kernelkiln.base.quantities import count
from kernelkiln.base.tools import Notify
from kernelkiln.frontends.manifest.expressions import as_cxx
from kernelkiln.frontends.manifest.family import Family
from kernelkiln.frontends.manifest.models import Scalar, for_json
from kernelkiln.frontends.manifest.operator import Operator
from kernelkiln.frontends.manifest.passing import Passing
from kernelkiln.frontends.usage import MAX_LOG_BYTES, usage_records
from kernelkiln.tuning.tables import is_blank, name_meant, read_table

MAX_SHAPES = 2000
Shape = dict[str, Scalar]
"""A value for each axis that a call decides, each size, and each number that a caller gives.

Results are stored as JSON, so an infinity or a NaN is its text.
"""


def show(shape: Mapping[str, Scalar]) -> str:
    return " ".join(f"{name}={as_cxx(value)}" for name, value in shape.items())


def _assignments(text: str, where: str) -> dict[str, str]:
    words = re.split(r"[\s,;]+", re.sub(r"\s*=\s*", "=", text).strip(" \t,;"))
    if stray := [word for word in words if "=" not in word]:
        raise KilnError(f"{where}: '{stray[0]}' is not of the form name=value")
    return {word.partition("=")[0]: word.partition("=")[2] for word in words}


def _entries(
    text: str, file: str, library: str, family: str, names: Sequence[str], note: Notify
) -> Iterator[tuple[str, dict[str, str]]]:
    lines = [(f"{file}:{n}", line) for n, line in enumerate(text.split("\n"), 1) if not is_blank(line)]
    if lines and lines[0][1].lstrip()[0] in "{[":
        if lines[0][1].lstrip()[0] == "[" or '"instance"' not in text:
            raise KilnError(f"{file} is no usage log; write a line such as `m=1 n=4096` for each shape, or a CSV file")
        records = usage_records(text, library, file, note)
        shapes = sorted({str(r["shape"]) for r in records if r.get("family") == family and "shape" in r})
        yield from ((file, _assignments(shape, file) if shape.strip() else {}) for shape in shapes)
    elif lines and re.match(r"[\s,;]*\w+\s*=", lines[0][1]):
        yield from ((where, _assignments(line.partition("#")[0], where)) for where, line in lines)
    elif lines:
        yield from read_table(text, file, names, note)


def _number(text: str, is_integer: bool) -> float | None:
    """The value of a cell, or None. A whole number may be written 16.0, but 4.000 could mean four or four thousand."""
    text = {"true": "1", "false": "0"}.get(text.lower(), text)
    try:
        value = float(text)
    except ValueError:
        return None
    if not is_integer:
        return value
    if not value.is_integer() or re.search(r"\.\d{3}$", text):
        return None
    return int(Decimal(text))


def _numbers(operator: Operator) -> dict[str, Passing]:
    return {p.param.name: p for p in operator.passings if p.param.name in operator.sizes or p in operator.scalars}


def _shapes(entry: Mapping[str, str], where: str, family: Family, operator: Operator) -> Iterator[Shape]:
    """An axis that the entry leaves open stands for each of its values, unless it has a default."""
    numbers = _numbers(operator)
    names = [*operator.fixed, *numbers]
    given = {}
    for name, text in entry.items():
        if not (known := name_meant(name, names)):
            raise KilnError(f"{where}: a shape of {family.name} has no '{name}'" + suggest(name, names))
        given[known] = text
    choices: list[list[Scalar]] = []
    for name in names:
        if name not in given and name in operator.defaults:
            choices.append([for_json(operator.defaults[name])])
        elif name in operator.fixed:
            values, label = family.space.values(name), given.get(name)
            found = [v.label for v in values if label in (None, v.word, as_cxx(v.label))]
            choices.append(found or [v.label for v in values if str(label).lower() == as_cxx(v.label).lower()])
            if not choices[-1]:
                raise KilnError(f"{where}: there is no {name} '{label}'; there are {', '.join(v.word for v in values)}")
        else:
            passing = numbers[name]
            value = _number(given.get(name, ""), passing.kind == "integer")
            if value is None or not passing.holds(value) or (name in operator.sizes and value < 0):
                problem = f"is '{given[name]}'" if name in given else "is missing"
                raise KilnError(
                    f"{where}: {name} {problem}; give a number that fits into {passing.c_type}, such as 128"
                )
            choices.append([for_json(value)])
    return (dict(zip(names, point, strict=True)) for point in itertools.product(*choices))


def read_shapes(path: Path, library: str, family: Family, operator: Operator, note: Notify) -> list[Shape]:
    """In the file's order, each once. Shapes that differ only in the caller's numbers count as one."""
    shapes: dict[tuple[Scalar, ...], Shape] = {}
    empty, names = 0, [*operator.fixed, *_numbers(operator)]
    for file in sorted(file for file in path.iterdir() if file.is_file()) if path.is_dir() else [path]:
        for where, entry in _entries(read_text(file, MAX_LOG_BYTES), str(file), library, family.name, names, note):
            for shape in _shapes(entry, where, family, operator):
                needed = (e for o in operator.operands if not o.optional for e in o.shape)
                if any(extent.of(shape) <= 0 for extent in needed):
                    empty += 1
                    continue
                shapes.setdefault(tuple(shape[name] for name in (*operator.fixed, *operator.sizes)), shape)
            if len(shapes) > MAX_SHAPES:
                raise KilnError(f"{path} has more than {MAX_SHAPES} shapes; list those that matter in a file")
    if empty:
        note(f"{path}: left out {count(empty, 'shape')} with an empty tensor")
    return list(shapes.values())
