"""What cicc's front end lists of the device code, before anything is optimised."""

import re
from collections import Counter, defaultdict

_LETTER = r"[\w$\\\x80-\xff]"
_STATIC = re.compile(
    rf"\n(?:static|extern)? +__(?:device|constant)__ ([^=;\n]*?)(?<!struct )(?<!union )(?<!enum )\b(_ZZ{_LETTER}+)"
)
_IS_CONSTANT = re.compile(r"\bconst\b[^*]*$")
# The start of a function or a variable, and the names that it gives.
_ENTITY = re.compile(r"^(?=(?:static|extern)? *_{2,3}(?:device|global|constant)__)", re.MULTILINE)
_DECLARED = re.compile(rf"(?<!{_LETTER})(?!_{{2,3}}[a-z]\w*__\b){_LETTER}+(?=[(\[;]| =)|(?<=\(\*){_LETTER}+")
_NAME = re.compile(rf"{_LETTER}+")
_FUNCTION_HEAD = re.compile(r"\n(?:static|extern)? *_{2,3}device__(\([^\n]*)")
_NAME_OF_FUNCTION = re.compile(r'\bconst char __T\d+\[\d+\] = "([^"\n]*)"')


def users_of_writable_statics(listing: str) -> dict[str, set[str]]:
    """For each that some code uses: itself, and the functions and variables that lead to it.

    The host cannot reach a function's static, so the optimiser takes the code that it sees for all that uses it. It
    folds one that is only read, and removes one that is only written.
    """
    declared = Counter(name for kind, name in _STATIC.findall(f"\n{listing}") if not _IS_CONSTANT.search(kind))
    found = {name: {name} for name in declared if listing.count(name) > declared[name]}
    direct_users: dict[str, set[str]] = defaultdict(set)
    for entity in _ENTITY.split(listing)[1:] if found else ():
        names = _DECLARED.findall(entity.partition("\n")[0])
        for name in set(_NAME.findall(entity)):
            direct_users[name].update(names)
    for static, users in found.items():
        pending = [static]
        while pending:
            pending += (new := direct_users[pending.pop()] - users)
            users |= new
    return found


def device_functions(listing: str) -> set[str]:
    """Those that are used or that other files could use, and a few other words."""
    heads = (head.split("(")[:-1] for head in _FUNCTION_HEAD.findall(listing))
    return {name for parts in heads for part in parts for name in part.replace("*", " ").split()[-1:]}


def function_name_strings(listing: str) -> set[str]:
    """The values of `__func__` and its like."""
    return set(_NAME_OF_FUNCTION.findall(listing))
