"""CUDA files with nvcc's flags, as the engine's items."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import digest
from kernelkiln.compilers.gcc.host import nvcc_command
from kernelkiln.compilers.nvcc import flags
from kernelkiln.compilers.nvcc.profiles import profile_flags
from kernelkiln.engine.device_code import with_targets
from kernelkiln.engine.recipes import complete, nvcc_arguments
from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.arch import Target
from kernelkiln.model.items import Item, Kind, Recipe
from kernelkiln.settings import UNLIMITED

_OWNED_FLAGS = ("-o", "-c", "-ccbin", *flags.TARGET_FLAGS, *flags.DEPFILE_FLAGS, *flags.OTHER_PRODUCT_FLAGS)


@dataclass(frozen=True)
class FlaggedFile:
    """A file, the object that it becomes, and its flags."""

    path: str
    target: str
    flags: tuple[str, ...]


def file_item(recipe: Recipe, order: int, source: str, identity: str) -> Item:
    """`identity` tells apart files of one name, and is the same in every checkout."""
    stem = re.sub(r"[^\w-]+", "_", os.path.basename(source).partition(".")[0], flags=re.ASCII)[:80]
    return Item(f"{stem}.{digest(identity)[:6]}", recipe, digest(identity)[:24], order, source)


def file_items(files: Sequence[FlaggedFile], workspace: Workspace, targets: Sequence[Target], cores: int) -> list[Item]:
    nvcc = nvcc_command(workspace.toolkit.nvcc, workspace.host, workspace.environ)
    after = profile_flags(workspace.settings.profile, workspace.toolkit.version)
    recipes: dict[object, Recipe] = {}
    items = []
    for order, file in enumerate(files):
        is_cu = file.path.endswith(".cu")
        identity = (file.flags, is_cu)
        if identity not in recipes:
            parsed = flags.parse(file.flags)
            if owned := [flag for flag in parsed if flag.name in _OWNED_FLAGS]:
                advice = "arch= names the targets, CXX the host compiler, and SCons the files"
                raise KilnError(f"remove {' '.join(owned[0].words)} from NVCCFLAGS: {advice}")
            if flags.language_of(file.path, parsed) != "cu":
                raise KilnError(
                    f"{file.path} is no CUDA file; give it to SCons' own builders, or add -x cu to NVCCFLAGS"
                )
            group = os.path.basename(os.path.dirname(workspace.paths.absolute(file.path)))
            words = with_targets(workspace, targets, ["-Xcompiler", "-fPIC", *file.flags, *after])
            recipe = Recipe(group, f"objects/{workspace.root.name}", Kind.CUDA_FILE, tuple(targets), limit=UNLIMITED)
            recipes[identity] = complete(recipe, workspace, nvcc_arguments(workspace, nvcc, words), cores)
        items.append(file_item(recipes[identity], order, file.path, f"{file.path} {file.target}"))
    return items
