"""A project folder into a Project."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelkiln.base.errors import KilnError, Problems
from kernelkiln.base.quantities import parse_size
from kernelkiln.base.settings_files import RUN_TABLE
from kernelkiln.base.toml import read_toml
from kernelkiln.frontends.manifest import models
from kernelkiln.frontends.manifest.axes import IDENTIFIER, MAX_INSTANCES
from kernelkiln.frontends.manifest.backward import Backward, read_backward
from kernelkiln.frontends.manifest.checking import check
from kernelkiln.frontends.manifest.family import MANIFEST, Family, read_family
from kernelkiln.frontends.manifest.options import read_options
from kernelkiln.frontends.manifest.sources import Promised
from kernelkiln.model.version import Version
from kernelkiln.toolkits import spelling

PYPROJECT = "pyproject.toml"
_KEYS = f"{PYPROJECT}: tool.kernelkiln."


@dataclass(frozen=True)
class Project:
    """A folder with `[tool.kernelkiln]` in its pyproject.toml."""

    root: Path
    library: str
    table: models.ProjectTable
    pyproject: dict[str, Any]
    families: tuple[Family, ...] = ()
    backwards: Mapping[str, Backward] = field(default_factory=dict)


def _own_table(root: Path) -> tuple[dict[str, Any], Any]:
    pyproject = read_toml(root / PYPROJECT, PYPROJECT) if (root / PYPROJECT).exists() else {}
    tools = pyproject.get("tool")
    return pyproject, tools.get("kernelkiln") if isinstance(tools, dict) else None


def _is_root(folder: Path) -> bool:
    """A table that holds only the settings of `kernelkiln run` does not make a project."""
    table = _own_table(folder)[1]
    if isinstance(table, dict) and table.keys() == {RUN_TABLE}:
        return any((folder / models.ProjectTable().kernels).glob(f"*/{MANIFEST}"))
    return table is not None


def find_root(start: Path) -> Path | None:
    """The nearest folder, from `start` upwards, whose pyproject.toml has our table."""
    return next(filter(_is_root, (start, *start.parents)), None)


def _check_matrix_and_release(table: models.ProjectTable, problems: Problems) -> None:
    checks: list[tuple[str, Any, str]] = [("release.max-size", parse_size, table.release.max_size)]
    checks += [(f"matrix.cuda[{index}]", Version, text) for index, text in enumerate(table.matrix.cuda)]
    for name, group in table.matrix.targets.items():
        if not re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII):
            problems.add(f"{_KEYS}matrix.targets.{name}", "name a group with letters, digits, - and _")
        others = {other: words for other, words in table.matrix.targets.items() if other != name}
        checks.append((f"matrix.targets.{name}", lambda text, o=others: spelling.parse(text, o), " ".join(group)))
    for key, parse, text in checks:
        try:
            parse(text)
        except KilnError as error:
            problems.add(_KEYS + key, str(error))


def _read_table(root: Path, problems: Problems) -> Project:
    pyproject, data = _own_table(root)
    if not isinstance(data, dict):
        raise KilnError(f"{root / PYPROJECT} has no [tool.kernelkiln] table; run `kernelkiln init` to write one")
    table = check(data, models.ProjectTable, PYPROJECT, problems, "tool.kernelkiln.") or models.ProjectTable()
    metadata = pyproject.get("project")
    name = metadata.get("name", "") if isinstance(metadata, dict) else ""
    library = table.library or re.sub(r"[-.]+", "_", str(name))
    if not IDENTIFIER.fullmatch(library) or len(library) > 100:
        problems.add(f"{_KEYS}library", "set it to a name of up to 100 letters, digits and _")
    _check_matrix_and_release(table, problems)
    return Project(root, library, table, pyproject)


def load_table(root: Path) -> Project:
    """The project without its families."""
    problems = Problems()
    project = _read_table(root, problems)
    problems.raise_any()
    return project


def load_project(root: Path, only_families: Collection[str] | None = None, promised: Promised | None = None) -> Project:
    """With `promised`, sources may be files that SCons has yet to build."""
    problems = Problems()
    project = _read_table(root, problems)
    table = project.table
    shared = read_options(table, root, root, _KEYS, problems)
    folders = sorted(path.parent for path in (root / table.kernels).glob(f"*/{MANIFEST}"))
    folders = [folder for folder in folders if only_families is None or folder.name in only_families]
    if not folders:
        problems.add(f"{table.kernels}/", f"no folder here has a {MANIFEST}; add {table.kernels}/<family>/{MANIFEST}")
    families = tuple(
        filter(None, (read_family(folder, root, shared, table.torch, problems, promised) for folder in folders))
    )
    total = sum(len(family.space) + len(family.sources) for family in families)
    if total > MAX_INSTANCES:
        problems.add(f"{table.kernels}/", f"{total:,} instances pass the limit of {MAX_INSTANCES:,}; split the library")
    else:
        _check_names(families, problems)
    # A backward may call any family, and has no bearing on compiling a few of them.
    backwards = _read_backwards(families, root, problems) if only_families is None else {}
    problems.raise_any()
    return Project(root, project.library, table, project.pyproject, families, backwards)


def _read_backwards(families: tuple[Family, ...], root: Path, problems: Problems) -> dict[str, Backward]:
    by_name, found = {family.name: family for family in families}, {}
    for family in families:
        try:
            if backward := read_backward(family, root, by_name):
                found[family.name] = backward
        except KilnError as error:
            problems.add(f"{family.manifest}: operator.backward", str(error))
    return found


def _check_names(families: tuple[Family, ...], problems: Problems) -> None:
    # The dispatcher's own C names share the instances' prefix.
    own = ["find", "load", "last_error", "kernel"]
    own += [name for family in families for name in (f"select_{family.name}", f"{family.name}_launcher")]
    owners = dict.fromkeys(own, "the generated header")
    for family in families:
        names = ["_".join([family.name, *[value.word for value in point]]) for point in family.space.points()]
        for name in names + [f"{family.name}_{file.word}" for file in family.sources]:
            if name in owners:
                other = "" if owners[name] == family.manifest else f" (the other is in {owners[name]})"
                problems.add(family.manifest, f"two instances are named {name}{other}; change a label, or drop one")
            owners[name] = family.manifest
