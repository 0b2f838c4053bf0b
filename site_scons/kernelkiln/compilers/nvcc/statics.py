"""The static variables of device functions, as cicc's front end lists them before anything is optimised.

The host cannot reach one, so the optimiser takes the code that it sees for all that uses it. It folds one that is only
read, and removes one that is only written.
"""

import re
from collections import Counter, defaultdict

_STATIC = re.compile(
    r"\n(?:static|extern)? +__(?:device|constant)__ ([^=;\n]*?)(?<!struct )(?<!union )(?<!enum )\b(_ZZ\w+)"
)
_IS_CONSTANT = re.compile(r"\bconst\b[^*]*$")
# The start of a function or a variable, and the names that it gives.
_ENTITY = re.compile(r"^(?=(?:static|extern)? *_{2,3}(?:device|global|constant)__)", re.MULTILINE)
_DECLARED = re.compile(r"\b(?!_{2,3}[a-z]\w*__\b)\w+(?=[(\[;]| =)|(?<=\(\*)\w+")
_NAME = re.compile(r"[A-Za-z_$][\w$]*")


def users_of_writable_statics(listing: str) -> dict[str, set[str]]:
    """For each that some code uses: itself, and the functions and variables that lead to it."""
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
