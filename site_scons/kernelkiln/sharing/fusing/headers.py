"""What in the shared text itself can carry state from one member to the next, or differ between files."""

import re
from collections.abc import Callable, Iterator

from kernelkiln.sharing.cuttable import promoting_pragma
from kernelkiln.sharing.fusing.shared_text import SharedText
from kernelkiln.sharing.module_ids import may_hold_own_module_id

_ATTRIBUTE = re.compile(r"__attribute__\s*\(\(.*?\)\)\)*")
# A constant expression or a type can tell whether such a function has been defined.
_CONSTANT = re.compile(r"\b(?:constexpr|consteval|auto)\b")
_FUNCTION = re.compile(r"\boperator\s*(?:\(\s*\)|[^(]+)|\b(?!decltype\b|alignas\b)\w+\s*(?=\()")
_WITHOUT_BODY = re.compile(r"(?<!delete)(?<!default)\s*;\Z")
_STANDARD_LIBRARY = re.compile(r'\n# \d+ "[^\n"]*/(?:c\+\+|cuda/std)/[^\n]*(?:\n(?!# \d)[^\n]*)*')
_KEEPS_UNUSED = re.compile(r"(?:\(\s*\(|,|::)\s*\Z")
_EXPLICIT_INSTANTIATION = re.compile(r"template\s+(?![\s<])")
_RENAMES_OR_REMEMBERS = re.compile(r"redefine_extname|\.macro\s")


def _defined_friends(shared: SharedText) -> Iterator[str]:
    for place in shared.places("friend"):
        head = _ATTRIBUTE.sub("", shared.rest(place))
        if head.endswith("{") and _CONSTANT.search(shared.lead(place) + head) and (function := _FUNCTION.search(head)):
            yield "".join(function[0].split())


def _is_announced(function: str, text: SharedText) -> bool:
    """Whether it is declared as `constexpr` or `auto`, without a body."""
    for place in text.places("operator" if function.startswith("operator") else function):
        rest = "".join(text.rest(place).split())
        is_bare = rest.startswith(f"{function}(") and _WITHOUT_BODY.search(rest)
        if is_bare and _CONSTANT.search(text.lead(place)) and text.specifiers(place):
            return True
    return False


def counting_friend(shared: SharedText) -> str | None:
    """To instantiate a class is to define its friends, and a template can ask whether that has happened yet."""
    friends = sorted(set(_defined_friends(shared)))
    libraries = SharedText(_STANDARD_LIBRARY.sub("", shared.text) if friends else "")
    announced = (name for name in friends if _is_announced(name, libraries))
    return next((f"the headers' friend '{name}' may count what each file instantiates" for name in announced), None)


def forced_definition(shared: SharedText) -> str | None:
    """Every file's object has such a definition, and in the unit's it looks like one that was needed."""
    for word in ("used", "__used__", "retain", "__retain__"):
        if any(re.search(r"__attribute|\[\[", lead) and _KEEPS_UNUSED.search(lead) for lead in shared.leads(word)):
            return f"the headers keep a definition with the attribute '{word}'"
    for place in shared.places("template"):
        if _EXPLICIT_INSTANTIATION.match(shared.code, place) and shared.lead(place).strip() in ("", "__extension__"):
            return f"the headers instantiate `{' '.join(shared.rest(place).split())[:60]}` in every file"
    return None


def own_module_id(shared: SharedText) -> str | None:
    is_named = may_hold_own_module_id(shared.code)
    return "an unnamed namespace in the headers has a type, which each file names differently" if is_named else None


def lasting_directive(shared: SharedText) -> str | None:
    renaming = _RENAMES_OR_REMEMBERS.search(shared.text)
    found = renaming[0].strip() if renaming else promoting_pragma(shared.text)
    return f"the headers have `{found}`" if found else None


HEADER_CHECKS: list[Callable[[SharedText], str | None]] = [
    counting_friend,
    forced_definition,
    own_module_id,
    lasting_directive,
]
