"""A planned library, from the engine's objects to the finished package."""

import os
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

from kernelkiln.base.errors import ToolFailed, closest
from kernelkiln.base.tools import Notify
from kernelkiln.engine.build import Build
from kernelkiln.frontends.manifest.context import Context
from kernelkiln.frontends.manifest.expand import instance_name
from kernelkiln.library import interface
from kernelkiln.library.contents import LinkedFile, libraries
from kernelkiln.library.layout import STATIC_RUNTIME
from kernelkiln.library.link import Linker
from kernelkiln.library.products import Products, are_current
from kernelkiln.library.selection import Selection
from kernelkiln.model.plan import Ready
from kernelkiln.model.receipt import Stored


class LibraryBuild:
    """What follows the compiles. `libraries` hold what the plan wants, the dispatcher first."""

    def __init__(
        self, context: Context, selection: Selection, build: Build, products: Products, linker: Linker
    ) -> None:
        self._context, self._selection, self.build = context, selection, build
        self._products, self._linker, self._layout = products, linker, products.layout
        wanted = [context.expansion.instances[item.order] for item in build.plan.wanted]
        self.libraries = libraries(self._layout, wanted)

    def start(self) -> None:
        """Check what takes seconds to check, and queue the compiles."""
        if self.build.plan.units:
            from kernelkiln.engine.preflight import MissingHeader, preflight

            try:
                preflight(self.build.planner, self.build.plan)
            except MissingHeader as missing:
                family = self._context.expansion.instances[missing.item.order].variant.family
                match = closest(missing.name, os.listdir(self._context.root / family.folder))
                hint = f"; did you mean '{match}'?" if match and match != missing.name else ""
                raise ToolFailed(
                    f"{family.manifest}: the header {missing.name} is missing{hint}", missing.log
                ) from None
            for library in self.libraries:
                self._linker.check_dependencies(library)
        self.build.start()

    @cached_property
    def incomplete(self) -> set[str]:
        """Source files call each other, so a module that lacks some is not linked. "" is the dispatcher."""
        wanted = {item.order for item in self.build.plan.wanted}
        return {i.variant.family.destination for i in self._selection.selected if i.source and i.order not in wanted}

    def library_at(self, path: Path) -> LinkedFile | None:
        """None if this build leaves the file as it is."""
        for library in self.libraries:
            if path in (library.path, library.static.path) and self.incomplete.isdisjoint({"", library.destination}):
                return library if path == library.path else library.static
        return None

    def why_stale(self, library: LinkedFile) -> str | None:
        return self._linker.why_stale(library, self.build.objects(library.orders))

    def link(self, library: LinkedFile, announce: Notify) -> bool:
        """Wait for the library's objects and link them. False if one failed to compile."""
        objects = self.build.wait(library.orders)
        if objects is not None and self._linker.why_stale(library, objects):
            self._products.claim([library.path])
            self._linker.link(library, objects)
            announce(f"linked {self._context.workspace.argument(library.path)}")
        return objects is not None

    def link_static_runtime(self) -> None:
        self._products.link(self._layout.lib / STATIC_RUNTIME, interface.static_runtime(self._context))

    def _package_files(self) -> dict[Path, str]:
        contents: dict[LinkedFile, Sequence[Ready]] = {
            lib: self.build.objects(lib.orders) or [] for lib in self.libraries
        }
        return interface.package_files(self._context, self._layout, contents, self._products.owns_package)

    def _undeclared(self, package_files: Collection[Path], of_others: Collection[Path]) -> list[Path]:
        """What an earlier build made and this one does not. A static library is kept while it is current."""
        layout, listed = self._layout, self._products.listed()
        declared = {*package_files, *of_others, *layout.headers, *(library.path for library in self.libraries)}
        declared |= {
            *self._linker.cuda_folders,
            layout.package / "_lib",
            layout.lib / STATIC_RUNTIME,
            self._context.root / "compile_commands.json",
        }
        statics = (library.static for library in self.libraries if library.static.path in listed)
        declared |= {static.path for static in statics if not self.why_stale(static)}
        return [path for path in listed if path not in declared and os.path.lexists(path)]

    def why_package_is_stale(self, of_others: Collection[Path]) -> str | None:
        if self.incomplete:
            return None
        if self.build.plan.has_work:
            return "its libraries change"
        files = self._package_files()
        moved = any(link.resolve() != folder.resolve() for link, folder in self._linker.cuda_folders.items())
        if moved or not are_current(files) or not (self._layout.package / "_lib").exists():
            return "its generated files changed"
        return next((f"{path} is no longer declared" for path in self._undeclared(files, of_others)), None)

    def finish_package(self, of_others: Collection[Path]) -> None:
        """`of_others` are files that another library of this process makes."""
        if self.incomplete:
            return
        layout, files = self._layout, self._package_files()
        self._products.remove(self._undeclared(files, of_others))
        self._products.link(layout.package / "_lib", os.path.relpath(layout.lib, layout.package))
        for link, folder in self._linker.cuda_folders.items():
            self._products.link(link, folder)
        self._products.write(files)
        self.build.remove_unused(self._is_outdated)

    @cached_property
    def _declared_names(self) -> set[str]:
        families = self._context.project.families
        points = (instance_name(family, point) for family in families for point in family.space.points())
        return {*points, *(f"{family.name}_{file.word}" for family in families for file in family.sources)}

    @cached_property
    def _whole_architectures(self) -> set[str]:
        """A narrowed build leaves other objects alone: the next whole one may want them."""
        settings, wanted = self._context.settings, self.build.plan.wanted
        narrowed = settings.only or settings.usage or len(wanted) < len(self._selection.eligible)
        return set() if narrowed else {item.recipe.arch for item in wanted}

    def _is_outdated(self, stored: Stored) -> bool:
        receipt = stored.receipt
        return receipt.arch in self._whole_architectures or receipt.name not in self._declared_names
