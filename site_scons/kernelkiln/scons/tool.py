"""`env.KernelLibrary()` and `env.KernelObjects()`."""

import atexit
import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import SCons.Node
import SCons.Node.Alias
import SCons.Script

from kernelkiln.base.collector import lasting_objects
from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import digest
from kernelkiln.cache.paths import PathMap
from kernelkiln.compilers.clangd import COMPILE_COMMANDS
from kernelkiln.engine.workspace import Workspace, toolkit_root
from kernelkiln.frontends.manifest.context import Context, resolve
from kernelkiln.frontends.manifest.project import load_project, load_table
from kernelkiln.frontends.manifest.select import why_absent
from kernelkiln.library.layout import Layout
from kernelkiln.library.products import Products
from kernelkiln.library.selection import selected_instances, with_goals
from kernelkiln.report.failures import describe_error
from kernelkiln.report.reference import scons_help
from kernelkiln.scons import clean, nodes
from kernelkiln.scons.goals import read_goals
from kernelkiln.scons.library import LibraryGraph, in_source_tree
from kernelkiln.scons.nodes import Node
from kernelkiln.scons.process import option, process
from kernelkiln.settings import COMMAND_LINE, VARIABLES, Settings
from kernelkiln.state.folders import Folders
from kernelkiln.toolkits.choice import Compilers, find_compilers

if TYPE_CHECKING:
    from kernelkiln.scons.objects import ObjectGraph

OBJECTS_SLOT = "objects"
_object_graphs: dict[str, tuple["ObjectGraph", Compilers]] = {}


def install(env: Any) -> None:
    env.AddMethod(kernel_library, "KernelLibrary")
    env.AddMethod(kernel_objects, "KernelObjects")


@contextlib.contextmanager
def _errors_as_messages() -> Iterator[None]:
    try:
        yield
    except (KilnError, OSError) as error:
        process().console.error(describe_error(error))
        sys.exit(2)


def _targets() -> list[str]:
    return list(map(str, SCons.Script.COMMAND_LINE_TARGETS))


def _explain_unknown(env: Any, context: Context) -> None:
    """Run at exit, when the SConstruct has declared all its own nodes. SCons says only that it knows no such file."""
    for target in _targets():
        known = target in SCons.Node.Alias.default_ans or os.path.lexists(target) or env.fs.Entry(target).has_builder()
        if not known:
            process().console.error(
                f"{target} is not a selected family or instance{why_absent(target, context.expansion)}"
            )


def _declare(env: Any, context: Context, products: Products) -> list[Node]:
    targets, layout, selection = _targets(), products.layout, selected_instances(context)
    goals = read_goals(targets, context, selection.selected, layout)
    graph = LibraryGraph(env, context, with_goals(selection, goals.instances, goals.only_ours), products)
    if context.settings.shard:
        return [graph.share()]
    libraries = graph.add_libraries()
    graph.add_names(goals, libraries)
    atexit.register(_explain_unknown, env, context)
    if "static" in targets:
        nodes.alias("static", graph.add_static_libraries(libraries) + libraries)
    if "wheel" in targets:
        nodes.alias("wheel", [graph.add_wheel(libraries)])
    if COMPILE_COMMANDS in targets:
        graph.add_editor_database()
    env.AppendUnique(CPPPATH=[env.fs.Dir(str(layout.include))], LIBPATH=[env.fs.Dir(str(layout.lib))])
    env.AppendUnique(RPATH=[str(layout.lib).replace("$", "$$")])
    return libraries


def kernel_library(env: Any, root: object = None, own_variables: Sequence[str] = (), **defaults: object) -> Any:
    """The nodes of the project's shared libraries, the dispatcher first.

    `root` is the folder of pyproject.toml. `own_variables` are the SConstruct's own command-line variables.
    Other keywords are defaults for the build variables.
    """
    place = env.Dir("." if root is None else str(root))
    folder, variant, run = Path(place.srcnode().abspath), Path(place.abspath), process()
    if option("help"):
        SCons.Script.Help(scons_help())
        return SCons.Node.NodeList([env.Dir(".")])
    with _errors_as_messages(), lasting_objects():
        promised = in_source_tree((node.get_abspath() for node in nodes.built_files(env.fs)), folder, variant)
        project = load_table(folder) if run.cleaning else load_project(folder, promised=promised)
        settings = run.settings(project.table, folder, variant, own_variables, defaults)
        layout, slot = Layout(settings.build, project.library), run.slot(settings.build, project.library)
        context = None if run.cleaning else resolve(project, settings, os.environ, run.console.say)
        folders = Folders(settings.build, slot)
        products = Products(layout, folder, run.open(folders, layout.lib, layout.include, layout.python))
        if context:
            context = replace(context, slot=slot, variant_dir=variant if variant != folder else None)
            found = _declare(env, context, products)
        else:
            found = clean.declare_cleaning(env, products, folders, folder, _targets())
    # With no Default(), SCons builds its top folder, which has only what lies under it.
    if not settings.build.is_relative_to(env.fs.Top.abspath) or settings.shard:
        env.Depends(env.fs.Top, found)
    return SCons.Node.NodeList(found)


def _object_graph(env: Any, settings: Settings, top: Path) -> tuple["ObjectGraph", Compilers]:
    from kernelkiln.scons.objects import ObjectGraph

    run, identity = process(), digest(repr(settings))
    if identity not in _object_graphs:
        compilers = find_compilers(settings, os.environ, {}, run.console.say)
        folders = Folders(settings.build, f"{OBJECTS_SLOT}{len(_object_graphs) or ''}")
        run.open(folders)
        paths = PathMap(top, {"@top": str(top), **toolkit_root(compilers.toolkit)}, relocatable=["@cuda"])
        probes = compilers.locator.probes
        workspace = Workspace(
            top, folders, paths, settings, compilers.environ, compilers.toolkit, compilers.host, probes
        )
        _object_graphs[identity] = ObjectGraph(env, workspace, compilers), compilers
    return _object_graphs[identity]


def _add_link_needs(env: Any, compilers: Compilers, relocatable: bool) -> None:
    """After `$LIBS`, so that a builder's own `LIBS=` does not drop them."""
    env.AppendUnique(KERNELKILN_LIBS=[f"-L{folder}" for folder in compilers.toolkit.library_dirs])
    if relocatable:
        env.PrependUnique(KERNELKILN_LIBS=["-lcudadevrt"])
    env.AppendUnique(KERNELKILN_LIBS=["-lcudart_static", "-lstdc++", "-lm", "-lrt", "-lpthread", "-ldl"])
    if "$KERNELKILN_LIBS" not in env.get("_LIBFLAGS", ""):
        env["_LIBFLAGS"] = f"{env.get('_LIBFLAGS', '')} $KERNELKILN_LIBS"


def kernel_objects(env: Any, sources: object, **overrides: object) -> Any:
    """A node for each CUDA file's object, for `SharedLibrary`, `StaticLibrary` and `Program`.

    Keywords that name a build variable are defaults for it. The others override the environment, as for any builder.
    """
    run, top = process(), Path(env.fs.Top.abspath)
    defaults = {name: overrides.pop(name) for name in list(overrides) if name in VARIABLES}
    own_env = env.Override(overrides)
    files = own_env.arg2nodes(sources, env.fs.File)
    prefix, suffix = own_env.subst("$OBJPREFIX"), own_env.subst("$OBJSUFFIX") or ".o"
    targets = [file.dir.File(f"{prefix}{file.name}{suffix}") for file in files]
    if option("help"):
        return SCons.Node.NodeList(targets)
    with _errors_as_messages():
        # An SConstruct with KernelObjects is not ours, so variables that we do not know are its own.
        foreign = [name for name in SCons.Script.ARGUMENTS if name.lower().replace("-", "_") not in VARIABLES]
        settings = run.settings(None, top, top, foreign, defaults)
        if (compiler := own_env.subst("$CXX")) and settings.origin("cxx") != COMMAND_LINE and "cxx" not in defaults:
            path = own_env.WhereIs(compiler) or compiler
            settings = replace(settings, cxx=path, given={**settings.given, "cxx": (path, "the SConstruct's CXX")})
        if run.cleaning:
            slots = (Folders(settings.build, path.name) for path in settings.build.glob(f"kiln/slots/{OBJECTS_SLOT}*"))
            made = [path for folders in slots for path in (folders.internal, folders.journal) if folders.is_ours]
            for target in targets:
                if not target.has_builder():
                    nodes.product(env, Path(target.get_abspath()), clean.NOTHING).attributes.shared = 1
                    clean.clean_with(
                        env, target, [*made, *Path(target.dir.abspath).glob("device_link_????????.o")], top
                    )
            return SCons.Node.NodeList(targets)
        graph, compilers = _object_graph(env, settings, top)
        objects = [graph.add(own_env, file, target) for file, target in zip(files, targets, strict=True)]
        relocatable = bool(objects) and graph.is_relocatable(objects[0])
        _add_link_needs(env, compilers, relocatable)
        return SCons.Node.NodeList([*objects, graph.add_device_link(env, objects)] if relocatable else objects)
