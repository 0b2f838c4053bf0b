"""A file's module id. It names the file's unnamed namespaces, and under `-rdc` its device code.

nvcc derives it from the source's absolute path. Ours differs wherever that can matter, and is otherwise the same in
every checkout. It is an input of the steps, since a type's name can reach the code as a hash.
"""

from pathlib import Path

from kernelkiln.base.files import digest
from kernelkiln.cache.inputs import InputStates, Naming
from kernelkiln.compilers.gcc.objects import GLOBAL, ObjectFile, UnknownObject
from kernelkiln.model.assignment import Assignment, Source
from kernelkiln.model.task import Product
from kernelkiln.sharing.reuse.texts import Text

_MIDDLE = "_7_unit_cu_"


def module_id(*facts: object) -> str:
    """All have one length, so that a fused unit's can give way to a member's in any name."""
    digits = digest(*facts)
    return f"_{digits[:8]}{_MIDDLE}{digits[8:16]}"


def _strong_symbols(path: Path) -> set[str]:
    return {each.name for each in ObjectFile(path.read_bytes()).symbols if each.binding == GLOBAL and each.is_entity}


def shares_module_id(made: Path, other: Path) -> bool:
    """Whether two objects have one id, and define nothing else that would keep them out of one program."""
    try:
        mine, theirs = (_strong_symbols(path) for path in (made, other))
    except (OSError, UnknownObject):
        return False
    return not mine.isdisjoint(theirs) and all(_MIDDLE in name for name in mine & theirs)


def name_module(source: Source, host_text: Text, assignment: Assignment, states: InputStates, product: Product) -> str:
    """It covers the code, since one file may be compiled with several macros. Generated code is in its name already."""
    if source.text:
        return module_id(source.module_name)
    can_matter = source.root and (assignment.steps.is_relocatable or host_text.has_unnamed_namespace)
    folder = states.naming([source.root], Naming.MACRO) if can_matter else {}
    product.inputs.append(folder)
    return module_id(source.module_name, host_text.code_digest, folder)
