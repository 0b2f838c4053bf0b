"""The files that travel with a package: enough to compile on demand, or to build it all again."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hatchling.builders.sdist import SdistBuilder

from kernelkiln.frontends.adopt.requirement import build_requirements
from kernelkiln.frontends.manifest.project import PYPROJECT, Project
from kernelkiln.release.metadata import BACKEND, distribution_config, hatchling_errors, packages_itself
from kernelkiln.state.learned import COMMITTED_FILE

_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc", ".ipp")
_NEVER = ("__pycache__", "build", "dist", "venv", "node_modules")


def _walk(root: Path, folder: str) -> Iterator[str]:
    for place, folders, names in os.walk(root / folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name not in _NEVER]
        yield from (os.path.relpath(os.path.join(place, name), root) for name in names if not name.startswith("."))


def kernel_files(project: Project, with_sources: bool) -> list[str]:
    """The kernels folder, and the headers in include folders that lie within the project."""
    root = project.root
    families = [family for family in project.families if with_sources or len(family.space)]
    files = {PYPROJECT, *_walk(root, project.table.kernels), COMMITTED_FILE}
    folders = {folder for family in families for folder in family.options.include if not folder.startswith(("@", "/"))}
    for family in families:
        if family.operator and isinstance(family.operator.backward, str):
            files.add(os.path.normpath(os.path.join(family.folder, family.operator.backward)))
        files.update(source.path for source in family.sources)
        folders.update(os.path.dirname(source.path) for source in family.sources)
    files.update(name for folder in folders for name in _walk(root, folder) if name.endswith(_HEADERS))
    return sorted(name for name in files if not name.startswith("..") and (root / name).is_file())


def make_sdist(project: Project, build: Path, out: Path) -> Path:
    """One that `pip install` can build, whatever back end the checkout itself names."""
    config, root = distribution_config(project), project.root
    with hatchling_errors(), tempfile.TemporaryDirectory() as staging:
        if packages_itself(project):
            sdist = config["tool"]["hatch"]["build"]["targets"].setdefault("sdist", {})
            outputs = ["/build", "/dist", ".sconsign*", "/compile_commands.json", f"/{os.path.relpath(build, root)}"]
            sdist["exclude"] = [*sdist.get("exclude", ()), *outputs]
            files = {
                file.distribution_path: file.path
                for file in SdistBuilder(str(root), config=config).recurse_included_files()
            }
        else:
            names = [*kernel_files(project, with_sources=True), *(path.name for path in root.glob("LICEN[CS]E*"))]
            files = {name: str(root / name) for name in names}
        if project.pyproject.get("build-system", {}).get("build-backend") != BACKEND:
            import tomlkit

            for name, path in files.items():
                Path(staging, name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, Path(staging, name))
            config["build-system"] = {"requires": build_requirements(for_other_machines=True), "build-backend": BACKEND}
            Path(staging, PYPROJECT).write_text(tomlkit.dumps(config), encoding="utf-8")
            root = Path(staging)
        return Path(next(SdistBuilder(str(root), config=config).build(directory=str(out), versions=["standard"])))
