"""Whether a kernel means the same in a module of its own. It does if it uses nothing that has an address there."""

import re
from collections.abc import Iterable

from kernelkiln.compilers.nvcc.ptx import Module
from kernelkiln.sharing.lazy.guards import key_in

# cicc's own constants: strings, the names of functions, the first values of local arrays, and the tables of libdevice.
_LITERAL = re.compile(r"\$str(?:\$\d+)?|__unnamed_\d+|__const[_$]\w*(?:\$\w+)*|__cudart_\w+")
_IN_MEMORY = re.compile(r"\s*(?://.*\s+)*(?:\.(?:visible|weak|extern|common)\s+)*\.(?:global|const|tex|surf)")
_INDIRECT_CALL = re.compile(r"\.(?:callprototype|calltargets)\b")
_CALL = re.compile(r"\bcall(?:\.uni)?\s+(?:\([^)]*\)\s*,\s*)?[\w$]+")
_COMMENT = re.compile(r"//[^\n]*|^\s*\.loc\b[^\n]*", re.MULTILINE)
_NAME = re.compile(r"[A-Za-z_$][\w$]*")
_VARIABLE = re.compile(rb"(?:static|extern)? +__(?:device|constant)__ ([^=;\n]*?)(\b_ZZ\w+)(?:\[\d*\])*[ )]*[=;(]")
_IS_CONSTANT = re.compile(rb"\bconst\b[^*]*$")


def folded_variable(listing: Iterable[bytes], module: Module) -> str:
    """A function's static variable that the optimiser has removed, though a body that was off may use it too.

    The `listing` is the front end's, which has every variable that the kernels use.
    """
    for line in listing:
        found = _VARIABLE.match(line)
        if found and not _IS_CONSTANT.search(found[1]) and found[2].decode() not in module.names:
            return found[2].decode()
    return ""


def why_not_alone(kernel: str, module: Module) -> str:
    """Empty if it may have a module of its own."""
    if kernel not in module.kernels:
        return "is not found by itself"
    reached = module.reach([kernel])
    functions = reached & {*module.kernels, *module.functions}
    for name in sorted(reached):
        text = module.text_of(name)
        if key_in(text) is not None:
            return "takes the address of a kernel" if name != kernel else "is not found by itself"
        if _IN_MEMORY.match(text) and not _LITERAL.fullmatch(name):
            return f"uses the variable {name}"
        if name in functions:
            body = _CALL.sub("", _COMMENT.sub("", text).partition("{")[2])
            if _INDIRECT_CALL.search(body):
                return "calls a function through a pointer"
            if taken := functions.intersection(_NAME.findall(body)):
                return f"takes the address of {min(taken)}"
    return ""
