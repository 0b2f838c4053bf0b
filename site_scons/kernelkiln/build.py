"""The PEP 517 and PEP 660 back end. Config settings are build variables: `pip install . -C arch=sm_90a`."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from kernelkiln.base.errors import KilnError, explain
from kernelkiln.frontends.manifest.project import Project, load_project
from kernelkiln.release.editable import make_editable
from kernelkiln.release.invoke import run_scons
from kernelkiln.release.metadata import distribution_config, hatchling_errors
from kernelkiln.release.sources import make_sdist
from kernelkiln.release.wheels import make_wheels
from kernelkiln.settings import as_text, read_settings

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
    """Installers resolve dependencies from this, before anything is compiled."""

    def write(project: Project, build: Path) -> Path:
        with hatchling_errors():
            builder = WheelBuilder(str(project.root), config=distribution_config(project))
            folder = Path(metadata_directory, f"{builder.artifact_project_id}.dist-info")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "METADATA").write_text(
                builder.config.core_metadata_constructor(builder.metadata), encoding="utf-8"
            )
        return folder

    return _hook(config_settings, write)


prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel
