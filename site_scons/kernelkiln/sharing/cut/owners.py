"""Which of a unit's symbols each member's text defines.

Most bear a name that the member declares. An instance of a header's template does not, so the host compiler is given an
anchor for it: a variable that holds its address, or for a class a function that takes a pointer to it.
"""

import enum
import re
from collections.abc import Sequence

from kernelkiln.compilers.gcc.mangling import PREFIXES, read_name
from kernelkiln.sharing.fusing.check import Member
from kernelkiln.sharing.fusing.declarations import STORAGE_WORDS, Declaration, Form
from kernelkiln.sharing.fusing.tokens import Brackets, as_code, is_group, without_attributes

ANCHORS_FILE = "<anchors of kernelkiln>"
_ANCHOR = re.compile(r"kernelkiln_(defined|extern|class)_(\d+)_\d+")
_ADDRESS_OF = """\
template <class F> constexpr F *kernelkiln_address(F *function) { return function; }
template <class F, class C> constexpr F C::*kernelkiln_address(F C::*function) { return function; }
"""


class Anchor(enum.Enum):
    """What an anchor stands for."""

    DEFINED = "defined"
    EXTERN = "extern"
    CLASS = "class"


def _in_namespace(namespace: Sequence[str], code: str) -> str:
    return "".join(f"namespace {name} {{ " for name in namespace) + code + " }" * len(namespace) + "\n"


def _function_anchor(declaration: Declaration, label: str) -> str:
    result = [term for term in declaration.before if isinstance(term, Brackets) or term not in STORAGE_WORDS]
    parameters, *qualifiers = (term for term in declaration.after if not is_group(term, "{"))
    kind = as_code([*result, Brackets("(", without_attributes(parameters)), *qualifiers])
    address = f"::kernelkiln_address< {kind} >(&{as_code(declaration.declarator)})"
    anchor = Anchor.EXTERN if declaration.form is Form.EXTERN_TEMPLATE else Anchor.DEFINED
    code = f"static const auto kernelkiln_{anchor.value}_{label} __attribute__((used)) = {address};"
    return _in_namespace(declaration.namespace, code)


def _class_anchor(declaration: Declaration, label: str) -> str:
    """Outside any namespace, its parameter is mangled just as the class is at the start of its members' names."""
    alias = f"kernelkiln_type_{label}"
    qualified = "::".join([*filter(None, declaration.namespace), alias])
    function = f"__attribute__((used)) static void kernelkiln_class_{label}({qualified} *) {{}}\n"
    return _in_namespace(declaration.namespace, f"using {alias} = {as_code(declaration.declarator)};") + function


class SymbolOwners:
    """`anchors` is code for the end of the host's pass, which comes first among the `passes`."""

    def __init__(self, passes: Sequence[Sequence[Member]]) -> None:
        self.defined_names: set[str] = set()
        self._by_word: dict[str, int] = {}
        self._by_path: dict[tuple[str, ...], int] = {}
        self._classes: list[tuple[re.Pattern[str], int]] = []
        for members in passes:
            for position, member in enumerate(members):
                for declaration in member.declarations:
                    self._claim(declaration, member, position)
        anchors: list[str] = []
        for position, member in enumerate(passes[0]):
            for declaration in (each for each in member.visible if each.is_instance):
                anchor = _function_anchor if declaration.after else _class_anchor
                anchors.append(anchor(declaration, f"{position}_{len(anchors)}"))
        self.anchor_count = len(anchors)
        self.anchors = "".join([f'\n# 1 "{ANCHORS_FILE}" 3\n', _ADDRESS_OF, *anchors]) if anchors else ""

    def _claim(self, declaration: Declaration, member: Member, position: int) -> None:
        """The headers may use a function's name for something else, so only its whole path counts."""
        private = member.private_namespace(declaration)
        self._by_word |= dict.fromkeys(private[-1:], position)
        is_visible = declaration.has_c_linkage or not private
        if is_visible and declaration.form in (Form.FUNCTION, Form.CONSTANT, Form.TYPE) and not declaration.is_instance:
            for name in declaration.names:
                if not member.shared.has(name):
                    self._by_word[name] = position
                self._by_path[(name,) if declaration.has_c_linkage else (*declaration.namespace, name)] = position
                self.defined_names.add(name)

    def note_anchor(self, symbol: str) -> tuple[Anchor, int] | None:
        """If the symbol is an anchor: its kind and its member."""
        found = _ANCHOR.search(symbol) if "kernelkiln_" in symbol else None
        if found and Anchor(found[1]) is Anchor.CLASS:
            mangled = symbol[found.end() :].removeprefix("P")
            mangled = mangled[1:-1] if mangled.startswith("N") else mangled
            self._classes.append((re.compile(rf"_Z{PREFIXES}(?:N[rVK]*[RO]?)?{re.escape(mangled)}"), int(found[2])))
        return (Anchor(found[1]), int(found[2])) if found else None

    def _class_owner(self, symbol: str) -> int | None:
        """To instantiate a class is not to instantiate its member templates."""
        for pattern, position in self._classes:
            if (start := pattern.match(symbol)) and not read_name(f"_ZN{symbol[start.end() :]}").is_templated:
                return position
        return None

    def by_name(self, symbol: str) -> int | None:
        path = read_name(symbol).path
        owners = (self._by_word.get(word, self._by_path.get(path[:end])) for end, word in enumerate(path, 1))
        return next((owner for owner in owners if owner is not None), None)

    def c_function_owner(self, symbol: str) -> int | None:
        """A prototype in a header can give a member's function C linkage, and so a symbol without its namespace."""
        return next((owner for path, owner in self._by_path.items() if path[-1] == symbol), None)

    def owner(self, symbol: str) -> int | None:
        """With the instances of classes, once their anchors are noted."""
        return self._class_owner(symbol) if (owner := self.by_name(symbol)) is None else owner
