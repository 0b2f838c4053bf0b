"""The source file of a unit."""

import os
import re
from collections.abc import Callable

from kernelkiln.plan.model import Instance, Kind, Recipe, Unit
from kernelkiln.plan.prologue import macros_changed

# Objects made from other generated code must not be reused, so any change of this file's output raises it.
REVISION = 1
# What follows this line is plain C++, which lets units share the host front end's work on what precedes it.
PLAIN_TAIL_MARK = "struct kernelkiln_launchers_follow;"
INSTANCE_PLACE = re.compile(r"<instance (\w+)>")
_QUOTED_INCLUDE = re.compile(r'^(#\s*include\s*)"([^"]+)"', re.MULTILINE)


def preamble(recipe: Recipe) -> str:
    if recipe.kind is not Kind.LAUNCHER:
        return recipe.prologue
    names = (header if header.startswith("<") else f'"{header}"' for header in recipe.family.headers)
    return "".join(f"#include {name}\n" for name in names)


def _contained(code: str) -> str:
    """The code, with every macro that it changes put back afterwards."""
    macros = macros_changed(code)
    before, after = ("".join(f'#pragma {verb}_macro("{name}")\n' for name in macros) for verb in ("push", "pop"))
    return f"{before}{code}\n\n{after}"


def _launcher(library: str, instance: Instance) -> str:
    params = instance.recipe.family.params
    declarations = ", ".join(param.declaration for param in params)
    arguments = ", ".join(param.name for param in params)
    return (
        f'#line 1 "<instance {instance.name}>"\n'
        f"namespace kernelkiln_{instance.name} {{ {chr(10) * instance.body.lstrip().startswith('#')}{instance.body}\n"
        f'extern "C" __attribute__((visibility("default"))) int {library}_{instance.name}({declarations}) {{\n'
        f"  return {instance.call}({arguments});\n"
        "}\n}"
    )


def unit_source(library: str, unit: Unit, to_root: str, exists: Callable[[str], bool]) -> str:
    """`to_root` leads from the unit's folder to the project's root, and `exists` takes paths from that root."""
    recipe = unit.recipe
    if recipe.kind is Kind.LAUNCHER:
        mark = "" if recipe.family.template else PLAIN_TAIL_MARK + "\n"
        return preamble(recipe) + mark + "".join(_contained(_launcher(library, member)) for member in unit.members)

    def beside_the_files(match: re.Match[str]) -> str:
        # A quoted include is first looked for beside the file that has it, and the unit lies elsewhere.
        path = os.path.join(recipe.folder, match[2])
        return f'{match[1]}"{os.path.join(to_root, path)}"' if exists(path) else match[0]

    prologue = _QUOTED_INCLUDE.sub(beside_the_files, recipe.prologue)
    return prologue + "".join(_contained(member.body) for member in unit.members)
