"""A file's module id. It names the file's unnamed namespaces, and under `-rdc` its device code.

nvcc derives it from the source's absolute path. Ours differs wherever that can matter, and is otherwise the same in
every checkout. It is an input of the steps, since a type's name can reach the code as a hash.
"""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from kernelkiln.base.files import digest
from kernelkiln.cache.inputs import InputStates, Naming
from kernelkiln.compilers.gcc.objects import FUNCTION, GLOBAL, Symbol, UnknownObject, exported_symbols
from kernelkiln.model.assignment import Assignment, Source
from kernelkiln.model.task import Product

if TYPE_CHECKING:
    from kernelkiln.sharing.reuse.texts import Text

_MIDDLE = "_7_unit_cu_"
# Ours, or nvcc's own.
_HAS_ID = re.compile(r"_[0-9a-f]{8}_\d+_\w+")


def module_id(*facts: object) -> str:
    """All have one length, so that a fused unit's can give way to a member's in any name."""
    digits = digest(*facts)
    return f"_{digits[:8]}{_MIDDLE}{digits[8:16]}"


def _symbols(path: Path) -> list[Symbol]:
    with contextlib.suppress(OSError, ValueError, UnknownObject):
        return [each for each in exported_symbols(path) if each.is_entity]
    return []


def _may_be_linked_twice(symbols: Iterable[Symbol]) -> bool:
    """Whether an object defines nothing that would keep it and an equal one out of one program, but for its id."""
    return all(_HAS_ID.search(each.name) for each in symbols if each.binding == GLOBAL)


def clashing_symbol(path: Path) -> str:
    """One that would clash or be merged, if a program held this object and another with its module id."""
    symbols = _symbols(path)
    own = (each.name for each in symbols if each.binding == GLOBAL or each.info & 0xF != FUNCTION)
    return min(filter(_HAS_ID.search, own), default="") if _may_be_linked_twice(symbols) else ""


def name_module(
    source: Source, host_text: "Text", assignment: Assignment, states: InputStates, product: Product
) -> str:
    """It covers the code, since one file may be compiled with several macros. Generated code is in its name already."""
    if source.text:
        return module_id(source.module_name)
    can_matter = source.root and (assignment.steps.is_relocatable or host_text.has_unnamed_namespace)
    product.module_root = source.root if can_matter else ""
    folder = states.naming([source.root], Naming.LITERAL) if can_matter else {}
    return module_id(source.module_name, host_text.code_digest, folder)


def named_by_module_id(states: InputStates, root: str, made: Path) -> dict[str, str]:
    """A prefix map lets another checkout have the object, unless one program could hold that of both folders."""
    if not root:
        return {}
    return states.naming([root], Naming.LITERAL if _may_be_linked_twice(_symbols(made)) else Naming.MACRO)
