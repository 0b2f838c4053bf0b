"""What in the shared text itself can carry state from one member to the next, or differ between files."""

import re
from collections.abc import Callable, Iterator

from kernelkiln.sharing.cuttable import promoting_pragma
from kernelkiln.sharing.fusing.shared_text import SharedText
from kernelkiln.sharing.fusing.unnamed_namespaces import may_hold_own_module_id

_ATTRIBUTE = re.compile(r"__attribute__\s*\(\(.*?\)\)\)*")
# A constant expression or a type can tell whether such a function has been defined.
_CONSTANT = re.compile(r"\b(?:constexpr|consteval|auto)\b")
_FUNCTION = re.compile(r"\boperator\s*(?:\(\s*\)|[^(]+)|\w+\s*(?=\()")
# Without its spaces: a variable with its value, or a function that is defined after all.
_NO_PROTOTYPE = re.compile(r"^\w+\((?:\d|static_cast)|=(?:delete|default);")
_STANDARD_LIBRARY = re.compile(
    r'\n# \d+ "[^\n"]*/(?:c\+\+/(?:\d[\d.]*|v1)|include/(?:cccl/)?cuda/std)/[^\n]*(?:\n(?!# \d)[^\n]*)*'
)
_KEEPS_UNUSED = re.compile(r"(?:\(\s*\(|[,:])\s*\Z")
_EXPLICIT_INSTANTIATION = re.compile(r"template\s+(?![\s<])")
_BEFORE_A_DEFINITION = ("", "__extension__", 'extern "C++"')
# One renames a symbol that a member defines. The other is the assembler's, and a neighbour could use it.
_LASTING = ("redefine_extname", ".macro ")


def _defined_friends(shared: SharedText) -> Iterator[str]:
    """A result type may call a function too, so every name before a bracket counts."""
    for place in shared.places("friend"):
        head = _ATTRIBUTE.sub("", shared.rest(place))
        if head.endswith("{") and _CONSTANT.search(shared.lead(place) + head):
            yield from ("".join(name.split()) for name in _FUNCTION.findall(head))


def _is_left_undefined(function: str, text: SharedText) -> bool:
    """Whether it is declared as `constexpr` or `auto`, and no definition but a friend's is spelled alike."""
    declared, defined = set(), set()
    for place in text.places("operator" if function.startswith("operator") else function):
        head, lead = "".join(text.rest(place).split()), text.lead(place)
        if head.startswith(f"{function}(") and _CONSTANT.search(lead) and text.specifiers(place):
            if head.endswith("{") and "friend" not in lead:
                defined.add(head[:-1])
            elif head.endswith(";") and not _NO_PROTOTYPE.search(head):
                declared.add(head[:-1])
    return not declared <= defined


def counting_friend_in(whole: SharedText) -> str:
    """To instantiate a class is to define its friends, and a template can ask whether that has happened yet."""
    text = SharedText(_STANDARD_LIBRARY.sub("", whole.text))
    return next((name for name in sorted(set(_defined_friends(text))) if _is_left_undefined(name, text)), "")


def counting_friend(shared: SharedText, _: str) -> str | None:
    name = counting_friend_in(shared)
    return f"the headers' friend '{name}' may count what each file instantiates" if name else None


def forced_definition(shared: SharedText, _: str) -> str | None:
    """Every file's object has such a definition, and in the unit's it looks like one that was needed."""
    for word in ("used", "__used__", "retain", "__retain__"):
        if any(re.search(r"__attribute|\[\[", lead) and _KEEPS_UNUSED.search(lead) for lead in shared.leads(word)):
            return f"the headers keep a definition with the attribute '{word}'"
    for place in shared.places("template"):
        if _EXPLICIT_INSTANTIATION.match(shared.code, place) and shared.lead(place).strip() in _BEFORE_A_DEFINITION:
            return f"the headers instantiate `{' '.join(shared.rest(place).split())[:60]}` in every file"
    return None


def own_module_id(shared: SharedText, members_text: str) -> str | None:
    is_named = may_hold_own_module_id(shared.code, members_text)
    return "an unnamed namespace in the headers has something that each file names differently" if is_named else None


def lasting_directive(shared: SharedText, _: str) -> str | None:
    found = next((word.strip() for word in _LASTING if word in shared.text), promoting_pragma(shared.text))
    return f"the headers have `{found}`" if found else None


# Each is also given the text of all members.
HEADER_CHECKS: list[Callable[[SharedText, str], str | None]] = [
    counting_friend,
    forced_definition,
    own_module_id,
    lasting_directive,
]
