"""A release: audited wheels for each toolkit, an sdist, a record and checksums, and the hub's layout."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import file_digest
from kernelkiln.frontends.manifest.project import Project
from kernelkiln.library.layout import Layout
from kernelkiln.library.record import read_record
from kernelkiln.release.audit import Audit
from kernelkiln.release.hub import repository
from kernelkiln.release.hub.naming import read_identity
from kernelkiln.release.hub.variant import write_variant
from kernelkiln.release.inspector import Inspector
from kernelkiln.release.invoke import run_scons
from kernelkiln.release.matrix import Cell
from kernelkiln.release.metadata import packages_itself
from kernelkiln.release.sources import make_sdist
from kernelkiln.release.wheels import make_wheels

# Whatever the environment says, these make the bytes depend on the sources and the toolkit alone.
FIXED_VARIABLES = {"fuse": "stable", "profile": "release", "launcher": "none"}


def _package_the_project(project: Project, out: Path) -> None:
    result = subprocess.run([sys.executable, "-m", "build", "--quiet", "--outdir", str(out), str(project.root)])
    if result.returncode:
        raise KilnError("`python -m build` failed for the project itself; if it is missing, pip install build")


def release(
    project: Project,
    cells: Sequence[Cell],
    variables: Mapping[str, str],
    inspector: Inspector,
    show: Callable[[Audit], None],
) -> list[Path]:
    """Nothing reaches `dist/` unless every wheel passes its audit, and every variant the hub's rules."""
    rules, dist = project.table.release, project.root / "dist"
    identity = read_identity(project, rules.hub) if rules.hub else None
    builds: list[dict[str, Any]] = []
    if not any(cell.possible for cell in cells):
        raise KilnError(
            "no cell of the matrix can be built: " + "; ".join(why for cell in cells for why in cell.why_not)
        )
    with tempfile.TemporaryDirectory() as staging, tempfile.TemporaryDirectory() as hub_staging:
        out, hub = Path(staging), Path(hub_staging)
        for cuda in dict.fromkeys(cell.cuda for cell in cells if cell.possible):
            own = [cell for cell in cells if cell.cuda == cuda and cell.possible]
            arch = ";".join(dict.fromkeys(name for cell in own for name in cell.arch))
            build = inspector.settings.build / "release" / cuda
            run_scons(
                project.root, {**own[0].variables, "arch": arch, **variables, **FIXED_VARIABLES, "build": str(build)}
            )
            wheels = make_wheels(project, build, out, split=rules.split)
            if wheels[0].name in [name for earlier in builds for name in earlier["wheels"]]:
                raise KilnError(f"two toolkits would both give {wheels[0].name}; keep one of each major in matrix.cuda")
            for wheel in wheels:
                show(result := inspector.audit(wheel, rules))
                if result.problems:
                    raise KilnError(f"{wheel.name} fails its audit, so nothing was released")
            record = msgspec.to_builtins(read_record(Layout(build, project.library).record))
            builds.append({"wheels": [wheel.name for wheel in wheels], **record})
            if identity:
                variant = write_variant(wheels, project.library, identity, hub / repository.BUILDS, inspector.patchelf)
                builds[-1]["variant"] = variant.name
        make_sdist(project, inspector.settings.build, out)
        if not packages_itself(project) and "build-system" in project.pyproject:
            _package_the_project(project, out)
        (out / "release.json").write_text(json.dumps({"format": 1, "builds": builds}, indent=1) + "\n")
        (out / "SHA256SUMS").write_text(
            "".join(f"{file_digest(path)}  {path.name}\n" for path in sorted(out.iterdir()))
        )
        dist.mkdir(exist_ok=True)
        written = [Path(shutil.move(path, dist / path.name)) for path in sorted(out.iterdir())]
        if identity:
            written += repository.deliver(
                hub, dist / repository.FOLDER, repository.card_text(project, identity), identity
            )
        return written
