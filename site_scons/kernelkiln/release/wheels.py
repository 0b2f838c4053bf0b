"""A finished build into wheels."""

import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import msgspec
from hatchling.builders.plugin.interface import IncludedFile
from hatchling.builders.wheel import WheelBuilder

from kernelkiln.base.errors import KilnError
from kernelkiln.compilers.gcc.elf import dynamic_needs
from kernelkiln.frontends.manifest.project import Project
from kernelkiln.library.contents import LinkRole
from kernelkiln.library.interface import RUNTIME_MODULES, origin_text
from kernelkiln.library.layout import RECORD, Layout
from kernelkiln.library.products import is_marked
from kernelkiln.library.record import Record, read_record
from kernelkiln.model.version import Version
from kernelkiln.release import manylinux
from kernelkiln.release.contents import library_path
from kernelkiln.release.metadata import (
    Config,
    add_requirements,
    companion_config,
    distribution_config,
    hatchling_errors,
    torch_requirement,
)
from kernelkiln.release.sources import kernel_files
from kernelkiln.runtime._demand import ORIGIN
from kernelkiln.runtime._signature import backward_module
from kernelkiln.toolkits.libraries import requirement

Members = Mapping[str, Path | str]
"""From a path in the wheel to a file, or to the text of one."""


class _Builder(WheelBuilder):
    """The project's own files, then ours. An `__init__.py` of the project's replaces the generated one."""

    added: Mapping[str, str]
    tag: str
    with_own_files: bool

    def get_default_build_data(self) -> dict[str, Any]:
        return super().get_default_build_data() | {"tag": self.tag, "pure_python": False}

    def recurse_included_files(self) -> Iterator[IncludedFile]:
        own = {file.distribution_path: file for file in super().recurse_included_files() if self.with_own_files}
        for name, path in sorted(self.added.items()):
            package, _, inside = name.partition("/")
            if inside == "kernels/__init__.py" and own.keys() & {name, f"{package}/kernels.py"}:
                raise KilnError(f"{package}.kernels is generated, and the project has one too; rename it, or `library`")
            own.setdefault(name, IncludedFile(path, "", name))
        return iter(own.values())


def write_wheel(root: Path, config: Config, members: Members, tag: str, out: Path, with_own_files: bool = True) -> Path:
    with hatchling_errors(), tempfile.TemporaryDirectory() as folder:
        builder = _Builder(str(root), config=config)
        added = {}
        for index, (name, content) in enumerate(members.items()):
            added[name] = str(content if isinstance(content, Path) else Path(folder, str(index)))
            if isinstance(content, str):
                Path(added[name]).write_text(content, encoding="utf-8")
        builder.added, builder.tag, builder.with_own_files = added, tag, with_own_files
        return Path(next(builder.build(directory=str(out), versions=["standard"])))


def python_tag(record: Record) -> str:
    modules = [library for library in record.libraries if library.role is LinkRole.MODULE]
    version = f"cp{sys.version_info.major}{sys.version_info.minor}"
    if not modules:
        return "py3-none"
    if not all(module.file.endswith(".abi3.so") for module in modules):
        return f"{version}-{version}{sys.abiflags}"
    flags = " ".join(flag for module in modules for group in module.groups for flag in group.flags)
    minors = [int(digits, 16) for digits in re.findall(r"Py_LIMITED_API=0[xX]0?3(\w\w)", flags)]
    # The stable ABI began with Python 3.2, which is what a plain 3 or 1 stands for.
    return f"cp3{max(minors, default=2)}-abi3"


def wheel_tag(files: Iterable[Path], python: str, portable: bool) -> str:
    return f"{python}-{manylinux.honest_tags(map(dynamic_needs, files))[0] if portable else manylinux.plain_tag()}"


def local_version(record: Record) -> str:
    cuda = "cu" + Version(record.cuda).release.replace(".", "")
    return f"{cuda}.torch{'.'.join(record.torch.split('.')[:2])}" if record.torch else cuda


def requirements(project: Project, layout: Layout, record: Record) -> list[str]:
    """The PyTorch and the CUDA libraries that the binaries link, less those that users install themselves."""
    paths = (library_path(layout.python, record, library) for library in record.libraries)
    names = sorted({name for path in paths for name in dynamic_needs(path).libraries})
    own = (name for name in names if not any(fnmatchcase(name, glob) for glob in project.table.release.external))
    wheels = filter(None, (requirement(name, Version(record.cuda).major) for name in own))
    return list(dict.fromkeys([*([torch_requirement(record.torch)] if record.torch else []), *wheels]))


def _python_members(project: Project, layout: Layout, record: Record) -> dict[str, Path | str]:
    package = f"{record.library}/kernels"
    generated = [layout.package / name for name in ("__init__.py", "__init__.pyi", *RUNTIME_MODULES)]
    generated += [layout.package / f"{backward_module(family)}.py" for family in project.backwards]
    generated.append(layout.package.parent / "py.typed")
    if is_marked(top_level := layout.package.parent / "__init__.py"):
        generated.append(top_level)
    members: dict[str, Path | str] = {
        path.relative_to(layout.python).as_posix(): path for path in generated if path.is_file()
    }
    members[f"{package}/{RECORD}"] = msgspec.json.encode(record).decode()
    members |= {f"{package}/include/{path.name}": path for path in layout.headers}
    built = {(name, library.arch) for library in record.libraries for name in library.instances}
    archs = {library.arch for library in record.libraries if library.arch}
    if len(built) < len(archs) * sum(len(family.space) for family in project.families) or not built:
        if record.families:
            members |= {f"{package}/_project/{name}": project.root / name for name in kernel_files(project, False)}
        members[f"{package}/{ORIGIN}"] = origin_text("_project", {})
    return members


def wheel_config(project: Project, layout: Layout, record: Record, portable: bool) -> Config:
    """The metadata of a build's wheel, with what its binaries require."""
    rules = project.table.release
    config = distribution_config(project, local_version(record) if portable and rules.cuda_in == "version" else "")
    if (portable or rules.manylinux) and rules.cuda_in == "name":
        config["project"]["name"] += f"-cu{Version(record.cuda).major}"
    add_requirements(config, requirements(project, layout, record))
    return config


def make_wheels(project: Project, build: Path, out: Path, portable: bool = True, split: bool = False) -> list[Path]:
    """A `portable` wheel has CUDA in its version or name, and a manylinux tag. The base wheel comes first."""
    layout = Layout(build, project.library)
    record = msgspec.structs.replace(read_record(layout.record), split=split)
    rules = project.table.release
    config = wheel_config(project, layout, record, portable)
    portable = portable or rules.manylinux
    base, parts = dict[str, Path](), []
    for library in record.libraries:
        path = library_path(layout.python, record, library)
        member = {os.path.relpath(path, layout.python): path}
        if split and library.role is LinkRole.ARCH:
            shared = [each.file for each in record.libraries if each.role is not LinkRole.ARCH]
            alone = msgspec.structs.replace(record, split=False, libraries=[library], in_base_wheel=shared)
            described = {f"{record.library}/kernels/record-{library.arch}.json": msgspec.json.encode(alone).decode()}
            companion = companion_config(config, library.arch)
            requirement = "{name}=={version}".format(**companion["project"])
            config["project"].setdefault("optional-dependencies", {})[library.arch.replace("_", "-")] = [requirement]
            parts.append(
                write_wheel(
                    project.root, companion, {**member, **described}, wheel_tag([path], "py3-none", portable), out
                )
            )
        else:
            base |= member
    tag = wheel_tag(base.values(), python_tag(record), portable)
    return [write_wheel(project.root, config, {**_python_members(project, layout, record), **base}, tag, out), *parts]
