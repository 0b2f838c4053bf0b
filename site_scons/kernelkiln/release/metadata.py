"""A project's packaging metadata, as hatchling is given it."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

from hatchling.metadata.core import ProjectMetadata
from hatchling.plugin.manager import PluginManager
from packaging.utils import canonicalize_name

from kernelkiln.base.errors import KilnError
from kernelkiln.frontends.manifest.project import Project

BACKEND = "kernelkiln.build"
RUNTIME_REQUIREMENT = "apache-tvm-ffi>=0.1.5,<0.2"
Config = dict[str, Any]


@contextlib.contextmanager
def hatchling_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, FileNotFoundError) as error:
        raise KilnError(f"pyproject.toml: {error}") from None


def packages_itself(project: Project) -> bool:
    """False where [project] describes another distribution, and the kernels ship beside it under their own name."""
    name = project.pyproject.get("project", {}).get("name")
    backend = project.pyproject.get("build-system", {}).get("build-backend")
    return bool(name) and (backend == BACKEND or canonicalize_name(str(name)) == canonicalize_name(project.library))


def _version(project: Project) -> str:
    if "project" not in project.pyproject:
        return project.table.version or "0"
    with hatchling_errors():
        return str(ProjectMetadata(str(project.root), PluginManager(), copy.deepcopy(project.pyproject)).version)


def _own_packages(project: Project) -> list[str]:
    names = {project.library, str(project.pyproject["project"]["name"]).replace("-", "_")}
    names.update(family.module.partition(".")[0] for family in project.families if "." in family.module)
    places = (f"{base}{name}" for name in sorted(names) for base in ("", "src/", "python/"))
    return [place for place in places if (project.root / place / "__init__.py").exists()]


def distribution_config(project: Project, local: str = "") -> Config:
    """`local` is added to the version, as in 1.0+cu130."""
    version, own = _version(project), packages_itself(project)
    given = project.pyproject.get("project", {})
    config: Config = copy.deepcopy(project.pyproject)
    if not own:
        carried = {key: given[key] for key in ("license", "requires-python") if key in given}
        config = {"project": {"name": project.library, **carried}, "tool": {"kernelkiln": config["tool"]["kernelkiln"]}}
    config.setdefault("build-system", {"requires": [], "build-backend": BACKEND})
    table = config["project"]
    separator = "." if "+" in version else "+"
    table["version"] = f"{version}{separator}{local}" if local else version
    if dynamic := [name for name in table.pop("dynamic", ()) if name != "version"]:
        table["dynamic"] = dynamic
    needs_runtime = any(len(family.space) for family in project.families) and "dependencies" not in dynamic
    if needs_runtime and not any("tvm-ffi" in str(entry) for entry in table.get("dependencies", ())):
        table["dependencies"] = [*table.get("dependencies", ()), RUNTIME_REQUIREMENT]

    build = config["tool"].setdefault("hatch", {}).setdefault("build", {})
    wheel = build.setdefault("targets", {}).setdefault("wheel", {})
    if not {"include", "packages", "only-include"} & {*build, *wheel}:
        packages = _own_packages(project) if own else []
        wheel |= {"packages": packages} if packages else {"bypass-selection": True}
    return config


def add_requirements(config: Config, requirements: Sequence[str]) -> None:
    table = config["project"]
    new = [entry for entry in requirements if entry not in table.get("dependencies", ())]
    if new and "dependencies" in table.get("dynamic", ()):
        raise KilnError(f"the wheel must require {', '.join(new)}, and `dependencies` is dynamic; list them statically")
    if new:
        table["dependencies"] = [*table.get("dependencies", ()), *new]


def torch_requirement(version: str) -> str:
    """PyTorch's C++ interface changes with each minor release. A nightly or a vendor's build counts as its release."""
    return "torch=={}.{}.*".format(*version.split(".")[:2])


def companion_config(base: Config, arch: str) -> Config:
    """The wheel that holds one architecture's library."""
    table = base["project"]
    own = {
        "name": f"{table['name']}-{arch}".replace("_", "-"),
        "version": table["version"],
        "description": f"The {arch} kernels of {table['name']}",
        "dependencies": [f"{table['name']}=={table['version']}"],
    }
    return {"project": own, "tool": {"hatch": {"build": {"targets": {"wheel": {"bypass-selection": True}}}}}}
