"""The code that is generated for an instance."""

from kernelkiln.frontends.manifest.family import Family
from kernelkiln.frontends.manifest.instances import Instance
from kernelkiln.plan.model import generated_place
from kernelkiln.toolchain.steps.assignment import PLAIN_TAIL_MARK


def entry_symbol(library: str, instance_name: str) -> str:
    return f"{library}_{instance_name}"


def preamble(family: Family) -> str:
    names = (header if header.startswith("<") else f'"{header}"' for header in family.headers)
    includes = "".join(f"#include {name}\n" for name in names)
    return includes if family.template else f"{includes}{PLAIN_TAIL_MARK}\n"


def launcher_text(library: str, instance: Instance) -> str:
    params = instance.variant.family.params
    declarations = ", ".join(param.declaration for param in params)
    arguments = ", ".join(param.name for param in params)
    # The body's first line is line 1, unless it is a directive.
    gap = "\n" if instance.body.lstrip().startswith("#") else " "
    head = (
        f'extern "C" __attribute__((visibility("default"))) int {entry_symbol(library, instance.name)}({declarations})'
    )
    return (
        f'#line 1 "{generated_place(instance.name)}"\n'
        f"namespace kernelkiln_{instance.name} {{{gap}{instance.body}\n"
        f"{head};\n{head} {{\n"
        f"  return {instance.call}({arguments});\n"
        "}\n}\n"
    )
