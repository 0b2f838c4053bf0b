"""Compiling one instance for a Python package that lacks it. The package runs this and reads the path it prints."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import digest, read_state
from kernelkiln.base.user import is_writable
from kernelkiln.cli.call import Call
from kernelkiln.engine.build import Build
from kernelkiln.engine.engine import Engine
from kernelkiln.frontends.manifest.context import Context, resolve
from kernelkiln.frontends.manifest.family import MANIFEST
from kernelkiln.frontends.manifest.instances import Instance
from kernelkiln.frontends.manifest.project import load_project
from kernelkiln.library.finishing import LibraryBuild
from kernelkiln.library.layout import RECORD, Layout, demand_folder
from kernelkiln.library.link import Linker
from kernelkiln.library.products import Products
from kernelkiln.library.record import Record, read_record
from kernelkiln.library.selection import LibraryPlanner, Selection
from kernelkiln.model.arch import Target, named
from kernelkiln.report.console import Console
from kernelkiln.report.progress import Progress
from kernelkiln.report.provenance import instance_provenance
from kernelkiln.runtime._demand import ORIGIN
from kernelkiln.settings import Settings, read_settings, temporary_home
from kernelkiln.state.lock import lock_folder
from kernelkiln.state.outputs import Outputs
from kernelkiln.toolkits.locate import INSTALLED


def _as_built(arch: Target, record: Record) -> Target:
    """With PTX if the build has it: the dispatcher offers this architecture to every GPU that its PTX runs on."""
    asked = [target for target in map(named, record.targets) if target.number == arch.number]
    return replace(arch, ptx=arch.ptx or any(target.ptx and target.suffix in ("", arch.suffix) for target in asked))


def with_writable_folders(settings: Settings) -> Settings:
    """A container's cache may be read-only, and a library must be compiled somewhere."""
    if is_writable(demand_folder(settings)):
        return settings
    return replace(settings, cache=temporary_home() / "cache", cache_readonly=False)


def _context(call: Call, package: Path, instance: str, arch: str) -> Context:
    record, origin = read_record(package / RECORD), read_state(package / ORIGIN, 1)
    root = (package / origin.get("root", "")).resolve()
    if not (root / "pyproject.toml").exists():
        raise KilnError(f"the sources in {root} are gone; build or install {record.library} again")
    given = dict(origin.get("variables", {}))
    # Compilers that the build used, and that have since gone, give way to what is here now.
    given = {
        name: text for name, text in given.items() if name not in ("cuda", "cxx", "CUTLASS_DIR") or os.path.exists(text)
    }
    environ = {**({"CUTLASS_DIR": given.pop("CUTLASS_DIR")} if "CUTLASS_DIR" in given else {}), **call.environ}

    project = load_project(root, [name for name in record.families if f"{instance}_".startswith(f"{name}_")])
    for family in project.families:
        if [param.declaration for param in family.params] != record.families[family.name].params:
            raise KilnError(
                f"the `params` of {family.name}/{MANIFEST} changed after {record.library} was built; build it again"
            )
    settings = read_settings(
        {"arch": str(_as_built(named(arch), record))}, environ, project.table, root, {"cuda": INSTALLED, **given}
    )
    settings = with_writable_folders(settings)
    folder = (
        demand_folder(settings) / digest(f"{package.resolve()}{record.namespace}")[:16] / digest(instance, arch)[:16]
    )
    # What narrows or spreads a whole build has no bearing on one instance.
    settings = replace(
        settings, build=folder, only=(), usage=None, shard=None, executor="local", fuse="auto", profile=record.profile
    )
    return resolve(
        replace(project, families=tuple(replace(f, sources=()) for f in project.families)),
        settings,
        environ,
        call.console.say,
    )


def demand(call: Call) -> int:
    if len(call.operands) != 3:
        raise KilnError("the usage is: kernelkiln demand PACKAGE INSTANCE ARCH")
    package, name, arch = Path(call.operands[0]), call.operands[1], named(call.operands[2]).name
    context = _context(call, package, name, arch)
    focus = [instance for instance in context.expansion.instances if instance.name == name]
    if not focus:
        raise KilnError(f"the manifests in {context.root} no longer give {name} on {arch}; build the library again")

    path = build_alone(context, focus, call.console, package / "_lib" / f"lib{context.project.library}.so")
    if path is None:
        return 1
    call.console.data(json.dumps(str(path)))
    return 0


def build_alone(context: Context, instances: Sequence[Instance], console: Console, dispatcher: Path) -> Path | None:
    """A shared object with just these launchers of one architecture. None if one does not compile."""
    folders, layout = context.workspace.folders, Layout(context.settings.build, context.project.library)
    folders.make()
    # Processes that miss at once queue here, and all but the first find the work done.
    lock = lock_folder(folders.internal, console.say)
    folders.clear_leftovers(layout.lib)
    engine = Engine(context.settings, context.environ)
    planning, selection = LibraryPlanner(context, engine.budget), Selection((), tuple(instances), None, ())
    plan = planning.plan(selection)
    progress = Progress(console, engine.budget, context.settings.verbose)
    progress.follow(plan, context.workspace, functools.partial(instance_provenance, context))
    engine.listeners.append(progress)
    products = Products(layout, context.root, Outputs(layout.build))
    linker = Linker(context, dispatcher=dispatcher)
    build = LibraryBuild(context, selection, Build(engine, planning.planner, plan), products, linker)
    try:
        for link, folder in linker.cuda_folders.items():
            products.link(link, folder)
        # A launcher gives an exception's message to the dispatcher that lies beside it.
        products.link(layout.dispatcher, dispatcher)
        build.start()
        return build.libraries[1].path if build.link(build.libraries[1], lambda _: None) else None
    finally:
        engine.close()
        build.build.close()
        lock.release()
