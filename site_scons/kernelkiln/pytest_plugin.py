"""pytest fixtures for a built library. Every pytest run loads this, so it stays light and works with pytest 6."""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

NO_BUILD = "no kernel library is built; run scons, or name a build folder with --kiln-build"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kernelkiln")
    group.addoption("--kiln-build", metavar="FOLDER", help="the build folder to test (default: build)")
    group.addoption("--kiln-package", metavar="NAME", help="test this installed package instead of a build folder")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "kiln_family(name, **values): run once for each built instance of a family that has these axis values",
    )
    named = config.getoption("kiln_build")
    if not config.option.kiln_package:
        root = Path(str(config.rootdir))  # type: ignore[attr-defined]
        build = Path(named).resolve() if named else root / os.environ.get("KERNELKILN_BUILD", "build")
        records = sorted(build.glob("python/*/kernels/record.json"))
        if named and not records:
            raise pytest.UsageError(f"--kiln-build: {build} holds no finished build; run scons first")
        if records:
            config.option.kiln_package = records[0].parents[1].name
            sys.path.insert(0 if named else len(sys.path), str(build / "python"))


def _library(config: pytest.Config) -> ModuleType | None:
    name = config.option.kiln_package
    return importlib.import_module(f"{name}.kernels") if name else None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("kiln_family")
    if marker is None or "kiln_instance" not in metafunc.fixturenames:
        return
    library = _library(metafunc.config)
    declared = [instance for instance in library.instances() if instance.family == marker.args[0]] if library else []
    chosen = [i for i in declared if all(i.values.get(axis) == value for axis, value in marker.kwargs.items())]
    if library and not chosen:
        pytest.fail(f"kiln_family{marker.args} with {marker.kwargs} matches no declared instance", pytrace=False)
    cases = [pytest.param(instance, id=instance.name) for instance in chosen if instance.built]
    why = f"no such instance of {marker.args[0]} is in this build" if library else NO_BUILD
    metafunc.parametrize("kiln_instance", cases or [pytest.param(None, id="none", marks=pytest.mark.skip(reason=why))])


@pytest.fixture(scope="session")
def kiln_library(pytestconfig: pytest.Config) -> ModuleType:
    """The generated package of the build under test."""
    library = _library(pytestconfig)
    if library is None:
        pytest.skip(NO_BUILD)
    return library


@pytest.fixture
def kiln_kernel(kiln_library: ModuleType, kiln_instance: Any) -> Any:
    """The instance as a callable. The test is skipped if the GPU cannot run it."""
    families = (value for value in vars(kiln_library).values() if isinstance(value, kiln_library.Family))
    family = next(family for family in families if family.name == kiln_instance.family)
    try:
        return family.select(**kiln_instance.values)
    except kiln_library.NoGpu:
        pytest.skip("compiled, not run: there is no GPU")
    except (kiln_library.WrongGpu, kiln_library.Excluded) as error:
        pytest.skip(f"compiled, not run: {error}")
