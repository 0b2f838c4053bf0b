"""Whether a value can depend on a file's module id, which nvcc puts into the names of its unnamed namespaces.

A hash of `__PRETTY_FUNCTION__` is such a value. No renaming in a compiled object could change it.
"""

import re

from kernelkiln.sharing.fusing.declarations import Form, read_declarations
from kernelkiln.sharing.fusing.tokens import Unreadable, body_at, read_tokens

# As the source has it, or as cudafe++ has named it.
_UNNAMED_NAMESPACE = re.compile(r"namespace\s*(?:_GLOBAL__N_\w*\s*)?(?:(?:__attribute__|\[\[)[^{};]*)?(?:\{|<%)")
# A class that is no template's parameter, or a lambda. `typeid` can tell its name too.
_TYPE = re.compile(
    r"\b(?:struct|class|union|enum)\b(?!\s*(?:\.\.\.)?\s*\w*\s*[,>=])|(?<=[^\w\]])\[[^\[\]]*\]\s*(?:[({<]|mutable)"
)
_ASKS_FOR_NAME = ("__PRETTY_FUNCTION__", "__builtin_FUNCTION", "__builtin_source_location")


def _may_be_an_argument(name: str, text: str) -> bool:
    """By its address, or as a reference or an array."""
    for found in re.finditer(rf"{name}\b\s*(.)", text):
        before = re.sub(r"[\w\s]*::\s*", "", text[max(found.start() - 200, 0) : found.start()]).rstrip()
        is_address = before.endswith("&") and not re.search(r"(?:(?<!return)(?<=\w)|[&>])\s*&$", before)
        if is_address or before[-1:] + found[1] in ("<>", ",>", "<,"):
            return True
    return False


def may_hold_own_module_id(headers: str, behind: str = "") -> bool:
    """For the unnamed namespaces of these headers, in them or in the code `behind` them."""
    bodies = [body_at(headers, found.end()) for found in _UNNAMED_NAMESPACE.finditer(headers)]
    # cudafe++ adds one for extended lambdas, whose names nothing asks for.
    bodies = [body for body in bodies if "struct __nv_hdl_helper" not in body]
    if any(map(_TYPE.search, bodies)):
        return True
    if not bodies or not any(word in text for word in _ASKS_FOR_NAME for text in (headers, behind)):
        return False
    try:
        declarations = list(read_declarations(read_tokens(";".join(bodies))))
    except Unreadable:
        return True
    constants = {each.names[0] for each in declarations if each.form is Form.CONSTANT}
    has_others = any(each.form not in (Form.CONSTANT, Form.ALIAS, Form.USING, Form.ASSERTION) for each in declarations)
    return has_others or any(_may_be_an_argument(name, text) for name in constants for text in (headers, behind))
