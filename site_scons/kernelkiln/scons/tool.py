"""`env.KernelLibrary()`."""

import atexit
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import SCons.Node.Alias
import SCons.Script

from kernelkiln.base.errors import KilnError
from kernelkiln.driver import interface
from kernelkiln.driver.context import resolve
from kernelkiln.driver.layout import Layout
from kernelkiln.driver.lock import lock_folder
from kernelkiln.driver.planning import Planner
from kernelkiln.manifest.project import Project, load_project, load_table
from kernelkiln.manifest.variables import COMMAND_LINE, VARIABLES, Settings, read_settings
from kernelkiln.plan.select import why_absent
from kernelkiln.report.console import Console
from kernelkiln.report.failures import describe_error
from kernelkiln.report.plan import opening_lines, work_lines
from kernelkiln.report.reference import scons_help
from kernelkiln.scons.actions import Actions
from kernelkiln.scons.goals import read_goals
from kernelkiln.scons.graph import Graph, Node

COMPILE_COMMANDS = "compile_commands.json"


def install(env: Any) -> None:
    env.AddMethod(kernel_library, "KernelLibrary")


def _option(name: str) -> Any:
    """None where SCons runs as a library, without its command line."""
    try:
        return SCons.Script.GetOption(name)
    except AttributeError:
        return None


def _typed_jobs() -> int | None:
    """The number after `-j`, if one was typed."""
    jobs = vars(SCons.Script.Main.OptionsParser.values).get("num_jobs")
    return None if not jobs or getattr(jobs, "auto", False) else int(jobs)


def _settings(project: Project, own_variables: Sequence[str], defaults: Mapping[str, object]) -> Settings:
    arguments = {name: value for name, value in SCons.Script.ARGUMENTS.items() if name not in own_variables}
    settings = read_settings(arguments, os.environ, project.table, project.root, defaults)
    jobs = _typed_jobs()
    if jobs and not (settings.origin("jobs") == COMMAND_LINE and (settings.jobs or jobs) < jobs):
        return replace(settings, jobs=jobs, given={**settings.given, "jobs": (str(jobs), "-j")})
    return settings


def _clean(env: Any, layout: Layout, console: Console) -> list[Node]:
    """It needs no toolkit and no architecture, and leaves the cache alone."""
    for path in layout.products():
        if os.path.lexists(path):
            console.text(f"Removed {os.path.relpath(path)}")
            if not _option("no_exec"):
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    for target in SCons.Script.COMMAND_LINE_TARGETS:
        if not os.path.lexists(target):
            env.Alias(target)
    return [env.fs.File(str(layout.dispatcher))]


def _explain_unknown(env: Any, targets: Sequence[str], planner: Planner, console: Console) -> None:
    """Run at exit, when the SConstruct has declared all its own nodes. SCons says only that it knows no such file."""
    for target in targets:
        known = target in SCons.Node.Alias.default_ans or os.path.lexists(target) or env.fs.Entry(target).has_builder()
        if not known:
            console.error(f"{target} is no selected family or instance{why_absent(target, planner.context.expansion)}")


def _declare(env: Any, planner: Planner, console: Console) -> list[Node]:
    context, targets = planner.context, list(map(str, SCons.Script.COMMAND_LINE_TARGETS))
    layout, dry_run = context.layout, bool(_option("no_exec") or _option("question"))
    if not dry_run:
        lock_folder(layout.internal, console.say)
    goals = read_goals(targets, planner)
    plan = planner.plan(goals.focus, goals.instances, fetch=not dry_run)
    for line in opening_lines(plan) + work_lines(plan):
        console.say(line)
    if _typed_jobs() is None and hasattr(SCons.Script.Main.OptionsParser.values, "set_option"):
        SCons.Script.SetOption("num_jobs", planner.machine.cores()[0])

    actions = Actions(plan, console, bool(_option("keep_going")))
    if not dry_run:
        actions.open()
    graph = Graph(env, actions, dry_run)
    units = graph.add_units()
    if context.settings.shard:
        return list(env.Alias(f"{context.project.library}:shard", units))

    wanted = {instance.order for instance in plan.wanted}
    lacking = {i.recipe.family.module for i in planner.selected if i.source and i.order not in wanted}
    libraries = graph.add_libraries(lacking)
    graph.add_names(goals, libraries)
    atexit.register(_explain_unknown, env, targets, planner, console)
    if "static" in targets:
        env.Alias("static", graph.add_static_libraries() + libraries)
    if "wheel" in targets:
        graph.step("wheel", actions.pack_wheel, libraries, "pack the wheel")
    if COMPILE_COMMANDS in targets:
        from kernelkiln.driver.editor import editor_files

        files = editor_files(plan) | actions.headers
        graph.file(context.root / COMPILE_COMMANDS, lambda: interface.write_files(files), interface.are_current(files))
    env.AppendUnique(CPPPATH=[env.fs.Dir(str(layout.include))], LIBPATH=[env.fs.Dir(str(layout.lib))])
    env.AppendUnique(RPATH=[str(layout.lib).replace("$", "$$")])
    return libraries


def kernel_library(env: Any, root: object = None, own_variables: Sequence[str] = (), **defaults: object) -> Any:
    """The nodes of the project's shared libraries, the dispatcher first.

    `root` is the folder of pyproject.toml. `own_variables` are the SConstruct's own command-line variables.
    Other keywords are defaults for the build variables.
    """
    console = Console(quiet=bool(_option("silent")))
    folder = Path(env.Dir("." if root is None else str(root)).srcnode().abspath)
    try:
        if _option("help"):
            SCons.Script.Help(scons_help(VARIABLES))
            return SCons.Node.NodeList([env.Dir(".")])
        project = load_table(folder) if _option("clean") else load_project(folder)
        settings = _settings(project, own_variables, defaults)
        if _option("clean"):
            return SCons.Node.NodeList(_clean(env, Layout(settings.build, project.library), console))
        planner = Planner(resolve(project, settings, os.environ, console.say))
        return SCons.Node.NodeList(_declare(env, planner, console))
    except (KilnError, OSError) as error:
        console.error(describe_error(error))
        sys.exit(2)
