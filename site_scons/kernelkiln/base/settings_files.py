"""Finding and reading the files that hold settings: the user's own, and a tree's."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kernelkiln.base.errors import KilnError
from kernelkiln.base.toml import MAX_TOML_BYTES, read_toml

TREE_FILE, PYPROJECT = "kernelkiln.toml", "pyproject.toml"
USER_FILE = "config.toml"
_NAMES_US = re.compile(rb"(?:^|\r)[^#\r\n]*kernelkiln", re.MULTILINE)
RUN_TABLE = "run"


class SettingsFile(NamedTuple):
    """The variables that one table of a file sets. Relative paths among them start from the file's folder."""

    path: Path
    values: Mapping[str, object]

    def without(self, *names: str) -> "SettingsFile":
        return self._replace(values={name: value for name, value in self.values.items() if name not in names})


class UserFile(NamedTuple):
    """Its top level is for every command, and its `[run]` table for `kernelkiln run` alone."""

    for_all: SettingsFile
    for_runs: SettingsFile


def user_folder(environ: Mapping[str, str]) -> Path:
    """The XDG specification says to ignore a relative path in its variable."""
    named = environ.get("XDG_CONFIG_HOME") or os.environ.get("XDG_CONFIG_HOME", "")
    return Path(named if os.path.isabs(named) else os.path.expanduser("~/.config"), "kernelkiln")


def _table(data: object, path: Path, name: str) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise KilnError(f"{path}: {name} must be a table; write [{name}] on a line of its own, and the keys below it")
    return data


def _variables(path: Path, table: Mapping[str, object]) -> SettingsFile:
    """As on the command line, a name may have dashes and capitals."""
    values: dict[str, object] = {}
    for key, value in table.items():
        if (name := key.lower().replace("-", "_")) in values:
            raise KilnError(f"{path}: {name} is set twice; remove one")
        values[name] = value
    return SettingsFile(path, values)


def _top_and_run(path: Path) -> tuple[SettingsFile, SettingsFile]:
    data = read_toml(path, str(path))
    run = _table(data.pop(RUN_TABLE, {}), path, RUN_TABLE)
    return _variables(path, data), _variables(path, run)


def user_file(environ: Mapping[str, str]) -> UserFile:
    path = user_folder(environ) / USER_FILE
    if not (path.is_absolute() and os.path.exists(path)):
        return UserFile(SettingsFile(path, {}), SettingsFile(path, {}))
    return UserFile(*_top_and_run(path))


def _pyproject_table(path: Path) -> dict[str, Any] | None:
    """Another project's file is not ours to find fault with, so it is parsed only if it names us outside comments."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return None
    with path.open("rb") as stream:
        if not _NAMES_US.search(stream.read(MAX_TOML_BYTES).replace(b"\0", b"")):
            return None
    tools = read_toml(path, str(path)).get("tool")
    own = tools.get("kernelkiln") if isinstance(tools, dict) else None
    return None if own is None else _table(own, path, "tool.kernelkiln")


class TreeFiles(NamedTuple):
    """`for_runs` is what counts. `for_scons` has the other keys of `[tool.kernelkiln]`."""

    for_runs: SettingsFile
    for_scons: SettingsFile


def _files_in(folder: Path, say: Callable[[str], None]) -> TreeFiles | None:
    own, pyproject = folder / TREE_FILE, folder / PYPROJECT
    table = _pyproject_table(pyproject)
    if table is None and not os.path.isfile(own):
        return None
    for_scons = SettingsFile(pyproject, table or {}).without(RUN_TABLE)
    for_runs = _variables(pyproject, _table((table or {}).get(RUN_TABLE, {}), pyproject, "tool.kernelkiln.run"))
    if not os.path.isfile(own):
        return TreeFiles(for_runs, for_scons)
    if for_runs.values:
        say(f"[tool.kernelkiln.run] in {pyproject} is not used, because {TREE_FILE} is in the same folder")
    top, run = _top_and_run(own)
    if twice := sorted(top.values.keys() & run.values.keys()):
        raise KilnError(f"{own}: {twice[0]} is set twice; remove one")
    return TreeFiles(SettingsFile(own, {**top.values, **run.values}), for_scons)


def tree_files(cwd: Path, say: Callable[[str], None]) -> TreeFiles | None:
    """Those of the nearest folder, from `cwd` upwards, that has any.

    Anybody can leave a file in a folder such as /tmp, so above `cwd` a third user's files are skipped.
    """
    for folder in (cwd, *cwd.parents):
        paths = [path for path in (folder / TREE_FILE, folder / PYPROJECT) if os.path.isfile(path)]
        owners = {os.geteuid(), 0, os.stat(cwd).st_uid} if paths else set()
        if foreign := [path for path in paths if path.stat().st_uid not in owners and folder != cwd]:
            if foreign[0].name == TREE_FILE:
                say(f"{foreign[0]} is not used, because it belongs to another user")
        elif paths and (found := _files_in(folder, say)):
            return found
    return None
