"""A finished build into wheels."""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from hatchling.builders.plugin.interface import IncludedFile
from hatchling.builders.wheel import WheelBuilder

from kernelkiln.base.errors import KilnError
from kernelkiln.frontends.manifest.project import Project
from kernelkiln.library.contents import Role
from kernelkiln.library.interface import RUNTIME_MODULES, origin_text
from kernelkiln.library.layout import RECORD, Layout
from kernelkiln.library.products import is_marked
from kernelkiln.library.record import Record, read_record
from kernelkiln.release import manylinux
from kernelkiln.release.contents import library_path
from kernelkiln.release.metadata import Config, companion_config, distribution_config, hatchling_errors
from kernelkiln.release.sources import kernel_files
from kernelkiln.runtime._demand import ORIGIN
from kernelkiln.toolchain.elf import dynamic_needs
from kernelkiln.toolchain.version import Version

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


def wheel_tag(files: Iterable[Path], has_module: bool, portable: bool) -> str:
    version = f"cp{sys.version_info.major}{sys.version_info.minor}"
    python = f"{version}-{version}{sys.abiflags}" if has_module else "py3-none"
    return f"{python}-{manylinux.honest_tags(map(dynamic_needs, files))[0] if portable else manylinux.plain_tag()}"


def local_version(record: Record) -> str:
    torch = (
        f".torch{Version(record.torch.partition('+')[0].partition('a')[0].partition('.dev')[0]).release}"
        if record.torch
        else ""
    )
    return "cu" + Version(record.cuda).release.replace(".", "") + torch


def _python_members(project: Project, layout: Layout, record: Record) -> dict[str, Path | str]:
    package = f"{record.library}/kernels"
    generated = [layout.package / name for name in ("__init__.py", "__init__.pyi", *RUNTIME_MODULES)]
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


def make_wheels(project: Project, build: Path, out: Path, portable: bool = True, split: bool = False) -> list[Path]:
    """A `portable` wheel has the CUDA version in its own, and a manylinux tag. The base wheel comes first."""
    layout = Layout(build, project.library)
    record = msgspec.structs.replace(read_record(layout.record), split=split)
    config = distribution_config(project, local_version(record) if portable else "")
    base, parts = dict[str, Path](), []
    for library in record.libraries:
        path = library_path(layout.python, record, library)
        member = {os.path.relpath(path, layout.python): path}
        if split and library.role is Role.ARCH:
            alone = msgspec.structs.replace(record, split=False, libraries=[library])
            described = {f"{record.library}/kernels/record-{library.arch}.json": msgspec.json.encode(alone).decode()}
            companion = companion_config(config, library.arch)
            requirement = "{name}=={version}".format(**companion["project"])
            config["project"].setdefault("optional-dependencies", {})[library.arch.replace("_", "-")] = [requirement]
            parts.append(
                write_wheel(project.root, companion, {**member, **described}, wheel_tag([path], False, portable), out)
            )
        else:
            base |= member
    tag = wheel_tag(base.values(), any(library.role is Role.MODULE for library in record.libraries), portable)
    return [write_wheel(project.root, config, {**_python_members(project, layout, record), **base}, tag, out), *parts]
