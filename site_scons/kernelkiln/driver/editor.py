"""`compile_commands.json`, in clang's words: clangd rejects nvcc's."""

import json
import os

from kernelkiln.driver.interface import Files
from kernelkiln.driver.planning import Plan
from kernelkiln.plan.flags import host_flags
from kernelkiln.plan.model import Kind, Recipe

# clang's CUDA wrapper includes these, and newer or smaller toolkits lack them.
_ABSENT_HEADERS = ("texture_fetch_functions.h", "curand_mtgp32_kernel.h")
_CUDA = ("-xcuda", "--cuda-host-only", "-nocudalib", "--no-cuda-version-check", "-Wno-unknown-cuda-version")
# CUDA 12 dropped texture references, which older clangs still declare functions for.
_WITHOUT_TEXTURES = "-D__CLANG_CUDA_TEXTURE_INTRINSICS_H__"


def _arguments(plan: Plan, recipe: Recipe, stand_ins: str) -> list[str]:
    context, command = plan.context, plan.planner.commands[recipe]
    words = ["clang" if recipe.kind is Kind.C_FILE else "clang++"]
    if recipe.kind.uses_nvcc:
        words += [*_CUDA, _WITHOUT_TEXTURES, f"--cuda-path={context.toolkit.root}", f"-idirafter{stand_ins}"]
        words += [f"-isystem{folder}" for folder in context.toolkit.include_dirs]
    words += host_flags(recipe.options.flags, recipe.kind)
    words += [f"-D{name}={text}" for name, text in command.defines]
    return words + [f"-I{os.path.normpath(context.places.real(folder))}" for folder in command.include]


def editor_files(plan: Plan) -> Files:
    """An entry for each source file, and for each header that a manifest names."""
    context = plan.context
    stand_ins = context.layout.internal / "clangd"
    recipes: dict[str, Recipe] = {}
    for instance in context.expansion.instances:
        family = instance.recipe.family
        for file in [instance.source] if instance.source else [os.path.join(family.folder, h) for h in family.headers]:
            recipes.setdefault(file, instance.recipe)
    entries = [
        {"directory": str(context.root), "file": str(path), "arguments": [*words, "-c", str(path)]}
        for file, recipe in recipes.items()
        if (path := context.root / file).is_file()
        for words in [_arguments(plan, recipe, str(stand_ins))]
    ]
    files = dict.fromkeys((stand_ins / name for name in _ABSENT_HEADERS), "")
    return files | {context.root / "compile_commands.json": json.dumps(entries, indent=1) + "\n"}
