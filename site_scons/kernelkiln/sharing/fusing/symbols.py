"""The check on a fused unit's object: what each file would have had its own copy of, and the text did not show.

The text cannot show a template that became local through its arguments, nor what lies in a library's headers. So every
writable symbol that is local to the file refuses the unit, unless it is known to be harmless.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelkiln.sharing.fusing.declarations import Declaration, Form
from kernelkiln.sharing.fusing.headers import Headers
from kernelkiln.sharing.fusing.state import is_constant, may_have_static_storage, runs_at_start

# nvcc names an unnamed namespace after the file, which leaves what is instantiated from it a global symbol.
_FILE_NAMESPACES = ("_GLOBAL__N_", "_INTERNAL_")
_READ_ONLY_SECTIONS = (".rodata", ".data.rel.ro", "*UND*")
# In a mangled name, a number is an identifier's length unless it is part of one of the first forms.
_NUMBER = re.compile(r"L[a-z]n?\d+E|(?<=E)n?\d+[E_]|S[0-9A-Z]*_|T\d*_|A\d+_|[CD]\d|_\d+_?$|B5cxx11|(\d+)")
# The stubs that launch and register kernels, and the helpers of extended lambdas.
_NVCC_OWN = re.compile(r"_+(?:nv_|cuda|fat|sti__|device_stub_|wrapper__device_stub_)")
# Libraries' variables that are not declared const and never change: iostream's marker, cuRAND's tables and pybind11's.
_FIXED_IN_LIBRARIES = re.compile(
    r"__ioinit|__cr_lgamma_table|mrg32k3aM[12]\w*|precalc_xorwow_\w+|tp_methods_impl|function_record_PyType_\w+"
)


class Symbol(NamedTuple):
    """A piece of data in an object. `names` are the identifiers in it, apart from unnamed namespaces."""

    text: str
    names: list[str]
    in_template_or_function: bool
    is_local: bool
    is_writable: bool


def _split_mangled(mangled: str) -> tuple[list[str], str]:
    """Its identifiers, and the letters between them."""
    names, letters, place = [], "", 0
    while number := _NUMBER.search(mangled, place):
        letters += mangled[place : number.start()]
        place = number.end() + int(number[1] or 0)
        if number[1]:
            names.append(mangled[number.end() : place])
    return names, letters + mangled[place:]


def read_symbols(listing: str) -> Iterator[Symbol]:
    """`listing` is from `nm --format=sysv`."""
    for line in listing.splitlines():
        cells = [cell.strip() for cell in line.split("|")]
        if len(cells) == 7 and cells[3] in ("OBJECT", "TLS"):
            text, letter, section = cells[0], cells[2], cells[6]
            names, letters = _split_mangled(text) if text.startswith("_Z") else ([text], "")
            names = [name for name in names if not name.startswith(_FILE_NAMESPACES)]
            is_local = letter in "bdr" or any(namespace in text for namespace in _FILE_NAMESPACES)
            is_nested = "I" in letters or text.startswith("_ZZ")
            is_writable = letter != "r" and not section.startswith(_READ_ONLY_SECTIONS)
            yield Symbol(text, names, is_nested, is_local, is_writable)


class Accounted:
    """What the check on a unit's text has found harmless. `own` are the members' declarations."""

    def __init__(self, headers: Headers, own: Sequence[Declaration]) -> None:
        self._headers = headers
        definitions = [d for d in own if d.body is not None or d.form is Form.VARIABLE]
        own_names = {name for declaration in definitions for name in declaration.names}
        # A member may specialise or overload a header's function, whose own variables would then bear that name too.
        own_names -= {name for name in own_names if any(map(may_have_static_storage, headers.named(name)))}
        self._reached_by_one = own_names.union(*(declaration.names for declaration in headers.state.values()))
        declarations = headers.outline.declarations
        self._variables = {name for d in (*declarations, *own) if d.form is Form.VARIABLE for name in d.names}
        self._local_types = {n for d in declarations if d.form is Form.TYPE and d.in_unnamed_namespace for n in d.names}

    def _is_harmless(self, symbol: Symbol) -> bool:
        text, names = symbol.text, symbol.names
        if text.startswith("_ZTI"):
            return self._local_types.isdisjoint(names)
        # A variable's guard and the unwinder's pointer to a type belong to a symbol that is judged itself.
        if not symbol.is_writable or text.startswith(("_ZGV", "DW.ref.")):
            return True
        if not names:
            return False
        *scopes, name = names
        if _NVCC_OWN.match(names[0]) or not self._reached_by_one.isdisjoint(scopes):
            return True
        if symbol.in_template_or_function:
            return False
        if _FIXED_IN_LIBRARIES.fullmatch(name):
            return True
        in_libraries = self._headers.library_variables(name)
        are_fixed = all(is_constant(each) and not runs_at_start(each, lambda _: ()) for each in in_libraries)
        return are_fixed and (bool(in_libraries) or name in self._variables)

    def shared_symbol(self, listing: str) -> str | None:
        """A symbol of the unit's object that two members may share, and would not have shared alone."""
        return next((s.text for s in read_symbols(listing) if s.is_local and not self._is_harmless(s)), None)
