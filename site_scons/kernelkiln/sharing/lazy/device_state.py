"""Whether a kernel means the same in a module of its own. It does if it uses nothing that has an address there."""

import re

from kernelkiln.compilers.nvcc.front_end_listing import users_of_writable_statics
from kernelkiln.compilers.nvcc.ptx import Module
from kernelkiln.sharing.lazy.guards import key_in

# cicc's own constants: strings, the names of functions, the first values of local arrays, and the tables of libdevice.
_LITERAL = re.compile(r"\$str(?:\$\d+)?|__unnamed_\d+|__const[_$]\w*(?:\$\w+)*|__cudart_\w+")
_IN_MEMORY = re.compile(r"\s*(?://.*\s+)*(?:\.(?:visible|weak|extern|common)\s+)*\.(?:global|const|tex|surf)")
_DECLARES_MEMORY = re.compile(r"(?:^|[{};])\s*\.(?:global|const)\b", re.MULTILINE)
_INDIRECT_CALL = re.compile(r"\.(?:callprototype|calltargets)\b")
_CALL = re.compile(r"\bcall(?:\.uni)?\s+(?:\([^)]*\)\s*,\s*)?[\w$]+")
_COMMENT = re.compile(r"//[^\n]*|^\s*\.loc\b[^\n]*", re.MULTILINE)
_NAME = re.compile(r"[A-Za-z_$][\w$]*")


def users_of_folded_variables(listing: str, module: Module) -> dict[str, str]:
    """The functions that use a function's static variable which the optimiser has removed, each with that variable.

    It removes one that is only read or only written, though a body that is switched off may do the other. The
    `listing` is that of cicc's front end, which has the code before that.
    """
    statics = users_of_writable_statics(listing)
    return {user: static for static, users in statics.items() if static not in module.names for user in users}


def why_not_alone(kernel: str, module: Module, listing: str) -> str:
    """Empty if it may have a module of its own. A name in the front end's `listing` is no literal of cicc's."""
    if kernel not in module.kernels:
        return "is missing when it is compiled separately"
    reached = module.reach([kernel])
    functions = reached & {*module.kernels, *module.functions}
    for name in sorted(reached):
        text = module.text_of(name)
        if key_in(text) is not None:
            return "takes the address of a kernel" if name != kernel else "is missing when it is compiled separately"
        if _IN_MEMORY.match(text) and (not _LITERAL.fullmatch(name) or name in listing):
            return f"uses the variable {name}"
        if name in functions:
            body = _CALL.sub("", _COMMENT.sub("", text).partition("{")[2])
            if _DECLARES_MEMORY.search(body):
                return "declares a variable in inline PTX"
            if _INDIRECT_CALL.search(body):
                return "calls a function through a pointer"
            if taken := functions.intersection(_NAME.findall(body)):
                return f"takes the address of {min(taken)}"
    return ""
