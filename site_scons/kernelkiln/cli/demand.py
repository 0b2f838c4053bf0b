"""Compiling one instance for a Python package that lacks it. The package runs this and reads the path it prints."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import digest, read_state
from kernelkiln.cli.call import Call
from kernelkiln.cuda.arch import Target, named
from kernelkiln.cuda.locate import INSTALLED
from kernelkiln.driver import interface
from kernelkiln.driver.build import Build
from kernelkiln.driver.context import Context, resolve
from kernelkiln.driver.layout import RECORD, demand_folder
from kernelkiln.driver.link import Linker, Role, libraries
from kernelkiln.driver.lock import lock_folder
from kernelkiln.driver.planning import Planner
from kernelkiln.driver.record import Record, read_record
from kernelkiln.manifest.family import MANIFEST
from kernelkiln.manifest.project import load_project
from kernelkiln.manifest.variables import read_settings
from kernelkiln.report.progress import Progress
from kernelkiln.runtime._demand import ORIGIN


def _as_built(arch: Target, record: Record) -> Target:
    """With PTX if the build has it: the dispatcher offers this architecture to every GPU that its PTX runs on."""
    asked = [target for target in map(named, record.targets) if target.number == arch.number]
    return replace(arch, ptx=arch.ptx or any(target.ptx and target.suffix in ("", arch.suffix) for target in asked))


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
    folder = demand_folder(settings) / digest(str(package.resolve()))[:16] / digest(instance, arch)[:16]
    # What narrows or spreads a whole build has no bearing on one instance.
    settings = replace(settings, build=folder, only=(), usage=None, shard=None, executor="local", fuse="auto")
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

    # Processes that miss at once queue here, and all but the first find the work done.
    lock_folder(context.layout.internal, call.console.say)
    plan = Planner(context).plan(focus, alone=True)
    build = Build(plan, Progress(plan, call.console))
    library = next(library for library in libraries(plan) if library.role is Role.ARCH)
    linker = Linker(plan, dispatcher=package / "_lib" / context.layout.dispatcher.name)
    build.clear_leftovers()
    try:
        interface.write_files(interface.header_files(plan))
        build.start()
        for unit in plan.units:
            build.wait(unit)
        objects = build.objects(focus)
        if objects is None:
            return 1
        if not linker.is_current(library, objects):
            linker.link(library, objects, lambda _: None)
    finally:
        build.close()
    call.console.data(json.dumps(str(library.path)))
    return 0
