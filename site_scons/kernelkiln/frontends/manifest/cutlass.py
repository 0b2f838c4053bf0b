"""The CUTLASS that a project names."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.frontends.manifest.project import Project
from kernelkiln.model.version import PATTERN
from kernelkiln.toolkits.fetch import GIT_PREFIX, Fetcher


@dataclass(frozen=True)
class Cutlass:
    """A copy of CUTLASS. `version`, which may be a git address, is set where it is one that we fetch."""

    root: Path
    version: str | None = None


def find_cutlass(project: Project, environ: Mapping[str, str], fetcher: Fetcher) -> Cutlass | None:
    wanted, origin = project.table.cutlass, "pyproject.toml"
    if not wanted:
        return None
    if environ.get("CUTLASS_DIR"):
        wanted, origin = environ["CUTLASS_DIR"], "CUTLASS_DIR"
    elif PATTERN.fullmatch(wanted) or wanted.startswith(GIT_PREFIX) or "://" in wanted:
        return Cutlass(fetcher.cutlass_root(wanted), wanted)
    folder = Path(os.path.abspath(project.root / os.path.expanduser(wanted)))
    for root in (folder, folder / "cutlass_library/source", folder / "source", folder.parent):
        if (root / "include/cutlass/cutlass.h").exists():
            return Cutlass(root)
    raise KilnError(f"{folder} (from {origin}) has no include/cutlass/cutlass.h; name CUTLASS's root, or a version")
