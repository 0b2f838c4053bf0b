"""The generated files beside the libraries: headers, the CMake config and the Python package."""

import json
import os
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path

import msgspec

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import holds, replacing, write_if_changed
from kernelkiln.codegen import headers, python
from kernelkiln.driver.context import Context
from kernelkiln.driver.link import Library, Role
from kernelkiln.driver.planning import Plan
from kernelkiln.driver.record import make_record
from kernelkiln.driver.reuse import Ready
from kernelkiln.runtime._demand import ORIGIN

RUNTIME_MODULES = ("_demand.py", "_errors.py", "_library.py")
Files = dict[Path, str]


def origin_text(root: str, variables: dict[str, str]) -> str:
    """Where compile-on-demand finds the sources, from the package's folder, and what the build was given."""
    return json.dumps({"format": 1, "root": root, "variables": variables})


def header_files(plan: Plan) -> Files:
    context = plan.context
    library, include = context.project.library, context.layout.include
    return {
        include / f"{library}.h": headers.library_header(library, context.project.families),
        include / f"{library}_instances.h": headers.instances_header(library, plan.wanted),
    }


def _origin(context: Context) -> str:
    settings = context.settings
    variables = {
        "cuda": context.toolkit.nvcc,
        "cxx": context.host.path,
        "cache": str(settings.cache or "off"),
        "tools": str(settings.tools),
        "offline": str(settings.offline),
    }
    if context.cutlass and not context.cutlass.version:
        variables["CUTLASS_DIR"] = str(context.cutlass.root)
    return origin_text(str(context.root), variables)


def package_files(plan: Plan, libraries: Mapping[Library, Sequence[Ready]]) -> Files:
    """The record comes last: it is what marks a build as finished."""
    context = plan.context
    layout, name = context.layout, context.project.library
    families = [family for family in context.project.families if len(family.space)]
    linkable = {library.arch or name: library for library in libraries if library.role is not Role.MODULE}
    targets = {target: library.path.name for target, library in linkable.items()}
    targets |= {f"{target}_static": library.static.path.name for target, library in linkable.items()}
    runtime = resources.files("kernelkiln.runtime")
    return {
        layout.lib / "cmake" / name / f"{name}Config.cmake": headers.cmake_config(name, targets),
        layout.package.parent / "__init__.py": python.REEXPORT,
        layout.package.parent / "py.typed": "",
        layout.package / "__init__.py": python.package_source(name, families),
        layout.package / "__init__.pyi": python.package_stub(name, families),
        **{layout.package / module: runtime.joinpath(module).read_text() for module in RUNTIME_MODULES},
        layout.package / ORIGIN: _origin(context),
        layout.record: msgspec.json.encode(make_record(plan, libraries)).decode(),
    }


def are_current(files: Files) -> bool:
    return all(holds(path, text) for path, text in files.items())


def write_files(files: Files) -> None:
    for path, text in files.items():
        write_if_changed(path, text)


def link_static_runtime(context: Context) -> None:
    """Static libraries need the runtime of the toolkit that built them, which their users may not know."""
    name = "libcudart_static.a"
    found = [path for folder in context.toolkit.library_dirs if (path := Path(folder, name)).exists()]
    if not found:
        raise KilnError(f"the toolkit in {context.toolkit.root} has no {name}; install its cudart package")
    with replacing(context.layout.lib / name) as partial:
        partial.symlink_to(found[0])


def finish_package(plan: Plan, libraries: Mapping[Library, Sequence[Ready]]) -> None:
    context, layout = plan.context, plan.context.layout
    current = {library.path for library in libraries}
    for targets in context.expansion.launcher_targets.values():
        for path in {layout.arch_library(target.name) for target in targets} - current:
            # The dispatcher would load it, though it was built from other sources.
            path.unlink(missing_ok=True)
    layout.package.mkdir(parents=True, exist_ok=True)
    if not os.path.lexists(layout.package / "_lib"):
        (layout.package / "_lib").symlink_to(os.path.relpath(layout.lib, layout.package))
    write_files(package_files(plan, libraries))
