"""Objects into shared and static libraries."""

import enum
import os
import re
import shutil
import sysconfig
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernelkiln.base.errors import ToolFailed
from kernelkiln.base.files import digest, read_state, replacing, stamp, write_if_changed, write_state
from kernelkiln.base.tools import Notify, run_tool
from kernelkiln.codegen.dispatcher import dispatcher_source
from kernelkiln.cuda.arch import merge
from kernelkiln.driver.planning import Plan
from kernelkiln.driver.reuse import Ready
from kernelkiln.plan.flags import host_flags, is_relocatable
from kernelkiln.plan.model import Instance

FORMAT = 1
_ALSO_WHEN_LINKING = re.compile(r"-f(?:openmp|sanitize=.*|lto.*|profile-arcs)|--coverage|-pthread")


class Role(enum.Enum):
    DISPATCHER = "dispatcher"
    ARCH = "arch"
    MODULE = "module"


@dataclass(frozen=True, eq=False)
class Library:
    path: Path
    role: Role
    instances: tuple[Instance, ...]
    arch: str = ""
    module: str = ""

    @property
    def static(self) -> "Library":
        return Library(self.path.with_suffix(".a"), self.role, self.instances, self.arch)


def libraries(plan: Plan) -> list[Library]:
    """The dispatcher comes first. It also holds the files under `sources`, except those of a Python module."""
    layout = plan.context.layout
    files, by_arch, by_module = [], defaultdict(list), defaultdict(list)
    for instance in plan.wanted:
        if not instance.source:
            by_arch[instance.recipe.arch].append(instance)
        elif module := instance.recipe.family.module:
            by_module[module].append(instance)
        else:
            files.append(instance)
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    return [
        Library(layout.dispatcher, Role.DISPATCHER, tuple(files)),
        *(Library(layout.arch_library(arch), Role.ARCH, tuple(held), arch) for arch, held in sorted(by_arch.items())),
        *(
            Library(layout.python / (module.replace(".", "/") + suffix), Role.MODULE, tuple(held), "", module)
            for module, held in by_module.items()
        ),
    ]


def _response_file(words: Sequence[str]) -> str:
    return "".join(re.sub(r"""([\\'"\s])""", r"\\\1", word) + "\n" for word in words)


class Linker:
    """`dispatcher` is the library whose `sources` the others may call, if it is not this build's own."""

    def __init__(self, plan: Plan, dispatcher: Path | None = None) -> None:
        self._plan, self._context = plan, plan.context
        self._dispatcher = dispatcher or plan.context.layout.dispatcher
        families = plan.context.project.families
        self.has_sources = bool(dispatcher) or any(family.sources and not family.module for family in families)

    @cached_property
    def _dispatcher_source(self) -> str:
        context = self._context
        project = context.project
        return dispatcher_source(project.library, project.families, context.expansion, context.toolkit.version)

    def needs_dispatcher(self, library: Library) -> bool:
        return library.role is Role.MODULE or (library.role is Role.ARCH and self.has_sources)

    def _flags(self, library: Library) -> list[str]:
        context, recipes = self._context, dict.fromkeys(instance.recipe for instance in library.instances)
        flags = ["-Wl,--as-needed", "-Wl,--exclude-libs,libcudart_static.a"]
        if library.role is not Role.MODULE:
            # A module leaves Python's own functions to the interpreter.
            flags += ["-Wl,--no-undefined", f"-Wl,-soname,{library.path.name}"]
        if self.needs_dispatcher(library):
            beside = os.path.relpath(context.layout.package / "_lib", library.path.parent)
            flags += [context.argument(self._dispatcher)]
            flags += ["-Xlinker", "-rpath=$ORIGIN" + f"/{beside}" * (library.role is Role.MODULE)]
        for entries in dict.fromkeys(recipe.options.link for recipe in recipes):
            flags += map(context.places.argument, entries)
        host = (flag for recipe in recipes for flag in host_flags(recipe.options.flags))
        flags += dict.fromkeys(filter(_ALSO_WHEN_LINKING.fullmatch, host))
        if context.torch and any(recipe.family.torch for recipe in recipes):
            flags += context.torch.link_flags(python_module=library.role is Role.MODULE)
        flags += [f"-L{folder}{stubs}" for stubs in ("", "/stubs") for folder in context.toolkit.library_dirs]
        flags += ["-lcudadevrt"] * any(is_relocatable(recipe.options.flags) for recipe in recipes)
        return [*flags, *["-lcudart_static"] * bool(recipes), "-lrt", "-lpthread", "-ldl"]

    def _fingerprint(self, library: Library, objects: Sequence[Ready]) -> str:
        context, flags = self._context, self._flags(library)
        own = context.argument(self._dispatcher)
        files = [stamp(context.root / flag) for flag in flags if not flag.startswith("-") and flag != own]
        source = self._dispatcher_source if library.role is Role.DISPATCHER else ""
        contents = [ready.stored.receipt.sha256 for ready in objects]
        return digest(context.toolkit.identity, context.host.identity, flags, files, source, contents)

    def _receipt(self, library: Library) -> Path:
        return (
            self._context.layout.state
            / "links"
            / f"{digest(library.path.relative_to(self._context.layout.build).parts)}.json"
        )

    def is_current(self, library: Library, objects: Sequence[Ready] | None) -> bool:
        receipt, now = read_state(self._receipt(library), FORMAT), stamp(library.path)
        if objects is None or now is None or receipt.get("file") != now[1:3]:
            return False
        return bool(receipt.get("fingerprint") == self._fingerprint(library, objects))

    def _run(self, command: list[str], library: Library, echo: Notify) -> None:
        context = self._context
        echo(" ".join(command))
        environ = {**context.environ, "TMPDIR": context.argument(context.layout.scratch)}
        result = run_tool(command, environ, context.root)
        if result.returncode:
            raise ToolFailed(f"linking {context.argument(library.path)} failed", result.stdout)

    def _device_link(self, library: Library, objects: Sequence[Ready], scratch: str, echo: Notify) -> list[str]:
        context = self._context
        relocatable = [r for r in objects if r.unit.recipe.targets and is_relocatable(r.unit.recipe.options.flags)]
        if not relocatable:
            return []
        targets = merge(target for ready in relocatable for target in ready.unit.recipe.targets)
        command = [*self._plan.planner.commands.nvcc, *(word for target in targets for word in target.gencode())]
        command += ["-dlink", "-Xcompiler", "-fPIC", "--keep", "--keep-dir", scratch, "-o", f"{scratch}/device.o"]
        command += [f"-L{folder}" for folder in context.toolkit.library_dirs]
        self._run(command + [context.argument(ready.stored.object) for ready in relocatable], library, echo)
        return [f"{scratch}/device.o"]

    def _own_inputs(self, library: Library, folder: Path, scratch: str) -> list[str]:
        context = self._context
        if library.role is Role.DISPATCHER:
            source = context.layout.sources / "dispatcher.c"
            write_if_changed(source, self._dispatcher_source)
            return ["-O1", "-fPIC", "-fvisibility=hidden", "-x", "c", context.argument(source), "-x", "none"]
        if library.role is Role.MODULE:
            return []
        # Weak template symbols are the same in every architecture's library, and must not bind across them.
        exported = "".join(f"  {context.project.library}_{instance.name};\n" for instance in library.instances)
        (folder / "exports.map").write_text(f"{{\nglobal:\n{exported}local: *;\n}};\n")
        return ["-Xlinker", f"--version-script={scratch}/exports.map"]

    def link(self, library: Library, objects: Sequence[Ready], echo: Notify) -> None:
        context = self._context
        folder = context.layout.scratch / f"link-{digest(library.path.name)[:8]}"
        folder.mkdir(parents=True, exist_ok=True)
        scratch, fingerprint = context.argument(folder), self._fingerprint(library, objects)
        inputs = [context.argument(ready.stored.object) for ready in objects]
        (folder / "objects").write_text(_response_file(inputs + self._device_link(library, objects, scratch, echo)))
        with replacing(library.path) as partial:
            output = context.argument(partial)
            if library.path.suffix == ".a":
                command = ["ar", "qcsD", output, f"@{scratch}/objects"]
            else:
                command = [context.host.path, "-shared", "-o", output, *self._own_inputs(library, folder, scratch)]
                command += [f"@{scratch}/objects", *self._flags(library)]
            self._run(command, library, echo)
        shutil.rmtree(folder)
        write_state(self._receipt(library), FORMAT, fingerprint=fingerprint, file=(stamp(library.path) or [])[1:3])
