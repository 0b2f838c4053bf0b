"""`compile_commands.json`, in clang's words: clangd rejects nvcc's."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from kernelkiln.frontends.manifest.context import Context
from kernelkiln.frontends.manifest.instances import Variant
from kernelkiln.frontends.manifest.items import Recipes
from kernelkiln.model.items import Kind

COMPILE_COMMANDS = "compile_commands.json"
# clang's CUDA wrapper includes these, and newer or smaller toolkits lack them.
_ABSENT_HEADERS = ("texture_fetch_functions.h", "curand_mtgp32_kernel.h")
_CUDA = ("-xcuda", "--cuda-host-only", "-nocudalib", "--no-cuda-version-check", "-Wno-unknown-cuda-version")
# CUDA 12 dropped texture references, which older clangs still declare functions for.
_WITHOUT_TEXTURES = "-D__CLANG_CUDA_TEXTURE_INTRINSICS_H__"


def _arguments(context: Context, recipes: Recipes, variant: Variant, stand_ins: Path) -> list[str]:
    words = ["clang" if variant.kind is Kind.C_FILE else "clang++"]
    if variant.kind.is_cuda:
        words += [*_CUDA, _WITHOUT_TEXTURES, f"--cuda-path={context.toolkit.root}", f"-idirafter{stand_ins}"]
        words += [f"-isystem{folder}" for folder in context.toolkit.include_dirs]
    return words + [word for word in recipes.host_flags(variant) if word != "-fno-gnu-unique"]


def stand_in_headers(context: Context) -> list[Path]:
    return [context.workspace.folders.internal / "clangd" / name for name in _ABSENT_HEADERS]


def is_our_database(path: Path) -> bool:
    """Whether every entry is in clang's words, as no other tool's is."""
    try:
        entries = json.loads(path.read_bytes())
        return all(
            entry.keys() == {"directory", "file", "arguments"} and _is_clang(entry["arguments"]) for entry in entries
        )
    except (OSError, ValueError, AttributeError, TypeError):
        return False


def _is_clang(arguments: Iterable[str]) -> bool:
    return next(iter(arguments), "") in ("clang", "clang++") and "-fPIC" in arguments


def database_text(context: Context, recipes: Recipes) -> str:
    """An entry for each source file, and for each header that a manifest names."""
    variants: dict[str, Variant] = {}
    for instance in context.expansion.instances:
        family = instance.variant.family
        for file in [instance.source] if instance.source else [os.path.join(family.folder, h) for h in family.headers]:
            variants.setdefault(file, instance.variant)
    entries = []
    for file, variant in variants.items():
        if (path := context.root / file).is_file():
            words = _arguments(context, recipes, variant, stand_in_headers(context)[0].parent)
            entries.append({"directory": str(context.root), "file": str(path), "arguments": [*words, "-c", str(path)]})
    return json.dumps(entries, indent=1) + "\n"
