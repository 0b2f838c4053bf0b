"""Which of a unit's symbols each member's text defines.

Most bear a name that the member declares. An instance of a header's template does not, so the host compiler is given an
anchor for it: a variable that holds its address, or for a class a function that takes a pointer to it.
"""

import re
from collections.abc import Sequence

from kernelkiln.compilers.gcc.mangling import PREFIXES, read_name
from kernelkiln.sharing.fusing.check import Member
from kernelkiln.sharing.fusing.declarations import STORAGE_WORDS, Declaration, Form
from kernelkiln.sharing.fusing.tokens import Brackets, as_code, attribute_names, is_group, without_attributes

ANCHORS_FILE = "<anchors of kernelkiln>"
_ANCHOR = re.compile(r"kernelkiln_(anchor|class)_(\d+)_\d+")
_ADDRESS_OF = """\
template <class F> constexpr F *kernelkiln_address(F *function) { return function; }
template <class F, class C> constexpr F C::*kernelkiln_address(F C::*function) { return function; }
"""


def _in_namespace(namespace: Sequence[str], code: str) -> str:
    return "".join(f"namespace {name} {{ " for name in namespace) + code + " }" * len(namespace) + "\n"


def _function_anchor(declaration: Declaration, label: str) -> str:
    result = [piece for piece in declaration.before if isinstance(piece, Brackets) or piece not in STORAGE_WORDS]
    parameters, *qualifiers = (piece for piece in declaration.after if not is_group(piece, "{"))
    kind = as_code([*result, Brackets("(", without_attributes(parameters)), *qualifiers])
    address = f"::kernelkiln_address< {kind} >(&{as_code(declaration.declarator)})"
    code = f"static const auto kernelkiln_anchor_{label} __attribute__((used)) = {address};"
    return _in_namespace(declaration.namespace, code)


def _class_anchor(declaration: Declaration, label: str) -> str:
    """Outside any namespace, its parameter is mangled just as the class is at the start of its members' names."""
    alias = f"kernelkiln_type_{label}"
    qualified = "::".join([*filter(None, declaration.namespace), alias])
    function = f"__attribute__((used)) static void kernelkiln_class_{label}({qualified} *) {{}}\n"
    return _in_namespace(declaration.namespace, f"using {alias} = {as_code(declaration.declarator)};") + function


def _needs_anchor(declaration: Declaration, member: Member) -> bool:
    spaces = set(attribute_names(declaration.pieces))
    is_instance = declaration.form is Form.INSTANTIATION
    is_instance = is_instance or (declaration.form is Form.FUNCTION and declaration.is_specialisation)
    # A specialisation for the device alone has a stand-in on the host, whose address cannot be taken.
    is_on_host = "device" not in spaces or "host" in spaces
    return is_instance and is_on_host and not member.is_own_template(declaration)


class SymbolOwners:
    """`anchors` is code for the end of the host's pass, which comes first among the `passes`."""

    def __init__(self, passes: Sequence[Sequence[Member]]) -> None:
        self._by_path: dict[tuple[str, ...], int] = {}
        self._by_name: dict[str, set[int]] = {}
        self._classes: list[tuple[re.Pattern[str], int]] = []
        anchors: list[str] = []
        for members in passes:
            for position, member in enumerate(members):
                for declaration in member.declarations:
                    self._claim(declaration, member, position)
                for declaration in member.visible if members is passes[0] else ():
                    if _needs_anchor(declaration, member):
                        anchor = _function_anchor if declaration.is_function else _class_anchor
                        anchors.append(anchor(declaration, f"{position}_{len(anchors)}"))
        self.anchor_count = len(anchors)
        self.anchors = "".join([f'\n# 1 "{ANCHORS_FILE}" 3\n', _ADDRESS_OF, *anchors]) if anchors else ""

    def _claim(self, declaration: Declaration, member: Member, position: int) -> None:
        if private := member.private_namespace(declaration):
            self._by_path[private] = position
        if declaration.form not in (Form.FUNCTION, Form.VARIABLE, Form.TYPE):
            return
        for name in declaration.names:
            self._by_name.setdefault(name, set()).add(position)
            if not declaration.is_specialisation:
                self._by_path[(*declaration.namespace, *declaration.qualifiers, name)] = position
            if declaration.has_c_linkage:
                self._by_path[(name,)] = position

    def note_anchor(self, symbol: str) -> tuple[int, bool] | None:
        """If the symbol is an anchor: its member, and whether it holds an address."""
        found = _ANCHOR.search(symbol) if "kernelkiln_" in symbol else None
        if found and found[1] == "class":
            mangled = symbol[found.end() :].removeprefix("P")
            mangled = mangled[1:-1] if mangled.startswith("N") else mangled
            self._classes.append((re.compile(rf"_Z{PREFIXES}(?:N[rVK]*[RO]?)?{re.escape(mangled)}"), int(found[2])))
        return (int(found[2]), found[1] == "anchor") if found else None

    def _class_owner(self, symbol: str) -> int | None:
        """To instantiate a class is not to instantiate its member templates."""
        for pattern, position in self._classes:
            if (start := pattern.match(symbol)) and not read_name(f"_ZN{symbol[start.end() :]}").is_templated:
                return position
        return None

    def owner(self, symbol: str) -> int | None:
        path = read_name(symbol).path
        owners = (self._by_path.get(path[:length]) for length in range(1, len(path) + 1))
        return next((owner for owner in owners if owner is not None), self._class_owner(symbol))

    def definers(self, symbol: str) -> set[int]:
        """The members that define something of this name in any namespace.

        A prototype in a header can give a function C linkage, or put it into an inline namespace.
        """
        return self._by_name.get("".join(read_name(symbol).path[-1:]), set())
