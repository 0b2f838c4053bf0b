"""The PEP 517 and PEP 660 back end. Config settings are build variables: `pip install . -C arch=sm_90a`."""

import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from kernelkiln.base.errors import KilnError, explain
from kernelkiln.frontends.manifest.project import Project, load_project
from kernelkiln.library.layout import Layout
from kernelkiln.library.record import read_record
from kernelkiln.release.editable import make_editable
from kernelkiln.release.invoke import run_scons
from kernelkiln.release.metadata import add_requirements, distribution_config, hatchling_errors, torch_requirement
from kernelkiln.release.sources import make_sdist
from kernelkiln.release.wheels import make_wheels, wheel_config
from kernelkiln.settings import as_text, read_settings
from kernelkiln.toolkits.libraries import WHEELS

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]
ConfigSettings = Mapping[str, str | list[str]] | None


def _hook(config_settings: ConfigSettings, work: Callable[[Project, Path], Path], compiles: bool = False) -> str:
    try:
        project = load_project(Path.cwd(), promised={})
        variables = {name.lstrip("-"): as_text(value) for name, value in (config_settings or {}).items()}
        build = read_settings(variables, os.environ, project.table, project.root).build
        if compiles:
            run_scons(project.root, {**variables, "build": str(build)})
        return work(project, build).name
    except (KilnError, OSError) as error:
        sys.exit(f"kernelkiln: error: {explain(error)}")


def build_wheel(
    wheel_directory: str, config_settings: ConfigSettings = None, metadata_directory: str | None = None
) -> str:
    out = Path(wheel_directory)
    return _hook(config_settings, lambda project, build: make_wheels(project, build, out, portable=False)[0], True)


def build_editable(
    wheel_directory: str, config_settings: ConfigSettings = None, metadata_directory: str | None = None
) -> str:
    return _hook(config_settings, lambda project, build: make_editable(project, build, Path(wheel_directory)), True)


def build_sdist(sdist_directory: str, config_settings: ConfigSettings = None) -> str:
    return _hook(config_settings, lambda project, build: make_sdist(project, build, Path(sdist_directory)))


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: ConfigSettings = None) -> str:
    """Installers resolve dependencies from this, as a rule before anything is compiled."""

    def write(project: Project, build: Path) -> Path:
        config = distribution_config(project)
        names_cuda = project.table.release.manylinux and project.table.release.cuda_in == "name"
        if names_cuda or any(entry[2:] in WHEELS for family in project.families for entry in family.options.link):
            # Only the build can tell its CUDA version, and which of CUDA's libraries it needs.
            _hook(config_settings, lambda _, folder: folder, compiles=True)
            layout = Layout(build, project.library)
            config = wheel_config(project, layout, read_record(layout.record), portable=False)
        elif any(family.torch for family in project.families) and importlib.util.find_spec("torch"):
            add_requirements(config, [torch_requirement(importlib.metadata.version("torch"))])
        with hatchling_errors():
            builder = WheelBuilder(str(project.root), config=config)
            folder = Path(metadata_directory, f"{builder.artifact_project_id}.dist-info")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "METADATA").write_text(
                builder.config.core_metadata_constructor(builder.metadata), encoding="utf-8"
            )
        return folder

    return _hook(config_settings, write)


prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel
