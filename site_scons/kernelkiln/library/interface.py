"""The generated files beside the libraries: headers, the CMake config and the Python package."""

import json
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path

import msgspec

from kernelkiln.base.errors import KilnError
from kernelkiln.frontends.manifest.context import Context
from kernelkiln.frontends.manifest.instances import Instance
from kernelkiln.library.codegen import headers, python
from kernelkiln.library.contents import LinkedFile, LinkRole
from kernelkiln.library.layout import STATIC_RUNTIME, Layout
from kernelkiln.library.record import make_record
from kernelkiln.model.plan import Ready
from kernelkiln.runtime._demand import ORIGIN
from kernelkiln.runtime._signature import backward_module

RUNTIME_MODULES = tuple(
    f"_{name}.py"
    for name in (
        "demand",
        "errors",
        "family",
        "gradients",
        "lazy_bits",
        "library",
        "operator",
        "outputs",
        "pickling",
        "signature",
        "torch",
    )
)


def origin_text(root: str, variables: dict[str, str]) -> str:
    """Where compile-on-demand finds the sources, from the package's folder, and what the build was given."""
    return json.dumps({"format": 1, "root": root, "variables": variables})


def header_files(context: Context, layout: Layout, instances: Iterable[Instance]) -> dict[Path, str]:
    library = context.project.library
    texts = headers.library_header(library, context.project.families), headers.instances_header(library, instances)
    return dict(zip(layout.headers, texts, strict=True))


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


def package_files(
    context: Context, layout: Layout, libraries: Mapping[LinkedFile, Sequence[Ready]], with_top_level: bool
) -> dict[Path, str]:
    """The record comes last: it is what marks a build as finished."""
    name, backwards = context.project.library, context.project.backwards
    families = [family for family in context.project.families if len(family.space)]
    linkable = {
        library.arch or library.path.stem.removeprefix("lib"): library
        for library in libraries
        if library.role is not LinkRole.MODULE
    }
    targets = {target: library.path.name for target, library in linkable.items()}
    targets |= {f"{target}_static": library.static.path.name for target, library in linkable.items()}
    runtime = resources.files("kernelkiln.runtime")
    top_level = {layout.package.parent / "__init__.py": python.REEXPORT, layout.package.parent / "py.typed": ""}
    return {
        layout.cmake_config: headers.cmake_config(name, targets),
        **(top_level if with_top_level else {}),
        layout.package / "__init__.py": python.package_source(name, families),
        layout.package / "__init__.pyi": python.package_stub(name, families),
        **{layout.package / module: runtime.joinpath(module).read_text() for module in RUNTIME_MODULES},
        **{layout.package / f"{backward_module(family)}.py": each.source for family, each in backwards.items()},
        layout.package / ORIGIN: _origin(context),
        layout.record: msgspec.json.encode(make_record(context, layout, libraries)).decode(),
    }


def static_runtime(context: Context) -> Path:
    """Static libraries need the runtime of the toolkit that built them, which their users may not know."""
    for folder in context.toolkit.library_dirs:
        if Path(folder, STATIC_RUNTIME).exists():
            return Path(folder, STATIC_RUNTIME)
    raise KilnError(f"the toolkit in {context.toolkit.root} has no {STATIC_RUNTIME}; install its cudart package")
