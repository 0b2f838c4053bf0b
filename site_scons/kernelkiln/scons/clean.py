"""What `scons -c` removes of a library. It needs no toolkit and no architecture, and leaves the cache alone."""

import atexit
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from kernelkiln.base.errors import KilnError
from kernelkiln.compilers.clangd import COMPILE_COMMANDS, is_our_database
from kernelkiln.library.layout import STATIC_RUNTIME
from kernelkiln.library.products import Products
from kernelkiln.library.record import read_record
from kernelkiln.model.receipt import Stored
from kernelkiln.scons import nodes
from kernelkiln.scons.nodes import Behaviour, Node
from kernelkiln.state.folders import OWN_FOLDERS, Folders
from kernelkiln.state.outputs import remove_empty_folders

NOTHING = Behaviour(lambda: None, int)


def stored_files(units: Iterable[Stored]) -> list[Path]:
    return [path for stored in units for path in (stored.object, stored.log, stored.path)]


def clean_with(env: Any, node: Node, paths: Sequence[Path], top: Path) -> None:
    env.Clean(node, [env.fs.Entry(str(path)) for path in paths if os.path.lexists(path)])
    atexit.register(remove_empty_folders, paths, top)


def engine_files(folders: Folders) -> list[Path]:
    """The objects, and the folders that only a build writes into."""
    if not folders.is_ours:
        return []
    return [*stored_files(folders.all_stored()), *(folders.internal / name for name in (*OWN_FOLDERS, "lock"))]


def _instances_by_family(products: Products) -> dict[str, set[str]]:
    families: dict[str, set[str]] = {}
    try:
        for library in read_record(products.layout.record).libraries:
            for group in library.groups:
                families.setdefault(group.family, set()).update(group.instances)
    except KilnError:
        pass
    return families


def _units_named(target: str, units: Sequence[Stored], families: dict[str, set[str]]) -> list[Stored]:
    name, _, arch = target.partition("@")
    names = families.get(name, {name})
    return [s for s in units if s.receipt.name in names and arch in ("", s.receipt.arch)]


def declare_cleaning(env: Any, products: Products, folders: Folders, root: Path, targets: Sequence[str]) -> list[Node]:
    """Each library takes its objects with it, and the dispatcher takes everything."""
    layout, top = products.layout, products.layout.build
    listed, units = products.listed(), folders.all_stored()
    linked = {path: nodes.product(env, path, NOTHING) for path in listed if path.suffix in (".so", ".a")}
    for path, node in linked.items():
        held = [stored for stored in units if path == layout.arch_library(stored.receipt.arch)]
        clean_with(env, node, stored_files(held), top)
    # Unless a build made the dispatcher, a file of its name is the user's.
    dispatcher = linked.pop(layout.dispatcher, None) or nodes.product(env, layout.dispatcher, NOTHING)
    dispatcher.set_noclean(layout.dispatcher not in listed)
    compiled = [path.parent / "__pycache__" for path in listed if path.parent == layout.package]
    if layout.package.parent / "__init__.py" in listed:
        compiled += layout.package.parent.glob("__pycache__/__init__.*.pyc")
    clean_with(env, dispatcher, [*listed, *dict.fromkeys(compiled), *engine_files(folders)], top)
    families = _instances_by_family(products)
    for target in targets:
        if target == "static":
            statics = [path for path in listed if path.suffix == ".a" or path.name == STATIC_RUNTIME]
            clean_with(env, nodes.alias(target, ()), statics, top)
        elif target == COMPILE_COMMANDS and is_our_database(root / target):
            nodes.product(env, root / target, NOTHING)
        elif (named := _units_named(target, units, families)) or target == "wheel":
            clean_with(env, nodes.alias(target, ()), stored_files(named), top)
    return [dispatcher, *(node for path, node in linked.items() if path.suffix == ".so")]
