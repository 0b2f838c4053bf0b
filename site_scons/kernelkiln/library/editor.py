"""`compile_commands.json`, in clang's words: clangd rejects nvcc's."""

import json
import os
from pathlib import Path

from kernelkiln.compilers.clangd import cuda_flags
from kernelkiln.frontends.manifest.context import Context
from kernelkiln.frontends.manifest.instances import Variant
from kernelkiln.frontends.manifest.items import Recipes
from kernelkiln.model.items import Kind


def headers_folder(context: Context) -> Path:
    return context.workspace.folders.internal / "clangd"


def _arguments(context: Context, recipes: Recipes, variant: Variant) -> list[str]:
    words = ["clang" if variant.kind is Kind.C_FILE else "clang++"]
    if variant.kind.is_cuda:
        toolkit = context.toolkit
        words += cuda_flags(toolkit.root, toolkit.version, toolkit.include_dirs, headers_folder(context))
    return words + [word for word in recipes.host_flags(variant) if word != "-fno-gnu-unique"]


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
            words = _arguments(context, recipes, variant)
            entries.append({"directory": str(context.root), "file": str(path), "arguments": [*words, "-c", str(path)]})
    return json.dumps(entries, indent=1) + "\n"
