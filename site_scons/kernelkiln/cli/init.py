"""`kernelkiln init`. It overwrites nothing, and writes only once everything is worked out."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import write_atomic
from kernelkiln.base.quantities import count
from kernelkiln.cli.call import Call
from kernelkiln.frontends.adopt import starter
from kernelkiln.frontends.adopt.database import Database
from kernelkiln.frontends.adopt.families import all_targets, family_tables
from kernelkiln.frontends.adopt.requirement import install_url, is_local
from kernelkiln.frontends.commands.record import RECORD_FILE, run_folder
from kernelkiln.frontends.manifest.family import MANIFEST
from kernelkiln.frontends.manifest.project import PYPROJECT
from kernelkiln.toolkits import spelling

LAST_RUN = "last-run"


def _database_path(call: Call, operand: str) -> Path:
    if operand == LAST_RUN and not (call.cwd / operand).exists():
        path = run_folder(call.settings, call.cwd) / RECORD_FILE
        if not path.exists():
            raise KilnError(f"no run is recorded for {call.cwd}; build it with `kernelkiln run -- COMMAND` first")
        return path
    path = call.cwd / operand
    return path / "compile_commands.json" if path.is_dir() else path


def _identity(call: Call, given: starter.Identity) -> starter.Identity:
    """A tree that packages itself has a name and a version, and a guess would give a wheel that replaces nothing."""
    known = starter.known_identity(call.cwd)
    identity = starter.Identity(given.name or known.name, given.version or known.version)
    if call.operands and (call.cwd / "setup.py").exists() and not all(identity):
        raise KilnError(
            "the project's name and version are in setup.py, which init does not run; add name=NAME version=1.0"
        )
    if identity.version and identity.version != "dynamic" and not re.fullmatch(r"\d[\w.+!-]*", identity.version):
        raise KilnError(f"version={identity.version} is not a version; write one like 1.0")
    return identity


def _lost(database: Database, root: Path) -> list[str]:
    left = [f"{remark}: {', '.join(where)}" for remark, where in database.left.items()]
    paths = {path for compilation in database.files.values() for path in compilation.include if path.startswith("/")}
    left += [f"{path} is outside the tree, so other machines may lack it" for path in sorted(paths)]
    if database.knows_links:
        left.append("linker options other than libraries and their folders")
    else:
        left.append(f"link flags, which compile_commands.json lacks: add libraries to `link`, or use `init {LAST_RUN}`")
    if own := [name for name in ("setup.py", "CMakeLists.txt") if (root / name).exists()]:
        left.append(f"the rest of {' and '.join(own)}: options, generated files, dependencies and what is installed")
    return left


def _notes_on_pip() -> list[str]:
    url = install_url()
    if url is None:
        return [
            "note: pip cannot get kernelkiln for an isolated build, since its origin is unknown or was deleted; "
            f'add "kernelkiln @ URL" to `requires` in {PYPROJECT}, or give pip --no-build-isolation'
        ]
    note = (
        f"note: {PYPROJECT} requires kernelkiln from {url}; before you share the project, write a URL that others have"
    )
    return [note] if is_local(url) else []


def init(call: Call) -> int:
    root, variables = call.cwd, dict(call.variables)
    if call.root == root:
        raise KilnError(f"{PYPROJECT} already has [tool.kernelkiln]; edit it, or run init in another folder")
    given = starter.Identity(variables.pop("name", None), variables.pop("version", None))
    call = replace(call, variables=variables)
    identity = _identity(call, given)
    files, left, summary, kernels = dict(starter.COMMON_FILES), [], [], "kernels"
    targets = spelling.parse(call.settings.arch).targets if "arch" in variables and call.settings.arch else ()
    if call.operands:
        database = Database([_database_path(call, operand) for operand in call.operands], root)
        kernels = next(name for name in ("kernels", "kiln", "kiln_families") if not (root / name).exists())
        tables = family_tables(database.files, root, kernels)
        files |= {f"{kernels}/{name}/{MANIFEST}": starter.toml_text(table) for name, table in tables.items()}
        targets, left = targets or all_targets(database.files), _lost(database, root)
        summary.append(f"{count(len(database.files), 'file')} in {count(len(tables), 'manifest')}")
    else:
        files |= starter.FIRST_FAMILY
    summary += [] if starter.has_own_build(root) else _notes_on_pip()
    kept = [name for name in files if (root / name).exists()]
    files = {name: text for name, text in files.items() if name not in kept}
    files[PYPROJECT] = starter.pyproject_text(root, list(map(str, targets)), kernels, identity)
    for name, text in files.items():
        write_atomic(root / name, text)
    lines = [*(f"wrote {name}" for name in files), *(f"kept your {name}" for name in kept), *summary]
    lines += [f"not carried over: {text}" for text in left]
    build = "scons -j auto" if targets else "scons arch=sm_90a -j auto"
    lines.append(f"next: {build}, then kernelkiln verify" if call.operands else f"next: {build}")
    call.show({"written": list(files), "kept": kept, "not_carried_over": left}, "\n".join(lines))
    return 0
