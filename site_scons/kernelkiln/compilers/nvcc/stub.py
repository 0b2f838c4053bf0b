"""The stub that cicc writes for the host compiler. It launches kernels, and registers them with the runtime."""

import re
from collections.abc import Iterable

END_OF_STUB = b"#pragma GCC diagnostic pop"
FATBIN_SECTION, RELOCATABLE_FATBIN_SECTION = ".nv_fatbin", "__nv_relfatbin"
FATBIN_SECTIONS = (FATBIN_SECTION, RELOCATABLE_FATBIN_SECTION)
REGISTERS_KERNEL = b"__cudaRegisterEntry("
REGISTRATIONS = "kernelkiln_registrations"
_CALLBACK = re.compile(r"^static void __nv_cudaEntityRegisterCallback\( ?void \*\*(\w+)\) ?\{(.*)\}$", re.MULTILINE)
_FOR_THE_MODULE = re.compile(r"(?:__nv_dummy_param_ref|__nv_save_fatbinhandle_for_managed_rt)\(\w+\)")
_KERNEL = re.compile(r"__cudaRegisterEntry\(.*, ([\w$]+), \(?-?\w+\)?\)")
_VARIABLE = re.compile(r"__cudaRegister(?:Managed)?Variable\(\w+, __shadow_var\(([\w$]+),.*")
_TEMPORARY = re.compile(r"\b__T\d+\b")
_POSITION = re.compile(r"^# \d.*|\s", re.MULTILINE)


class UnknownStub(Exception):
    """The stub registers something, or does so in a way, that is not known."""


def with_own_temporaries(stub: str) -> str:
    """cicc numbers the stub's local variables after those of the kernels' bodies."""
    numbers: dict[str, int] = {}
    return _TEMPORARY.sub(lambda found: f"__kernelkiln_{numbers.setdefault(found[0], len(numbers))}", stub)


def _without_variables(stub: str) -> tuple[str, str, set[str]]:
    """The text before and behind the end of the callback, and the statements that register variables."""
    callback = _CALLBACK.search(stub := with_own_temporaries(stub))
    if not callback:
        raise UnknownStub("no callback")
    statements = list(filter(None, map(str.strip, callback[2].split(";"))))
    variables = set(filter(_VARIABLE.fullmatch, statements))
    others = "".join(f" {statement};" for statement in statements if statement not in variables)
    return stub[: callback.start(2)] + others, stub[callback.end(2) :], variables


def with_all_variables(stub: str, others: Iterable[str]) -> str:
    """A constant is registered only where some code uses it. The stubs must be the same in all else but positions."""
    before, behind, variables = _without_variables(stub)
    rest = _POSITION.sub("", before + behind)
    for other_before, other_behind, more in map(_without_variables, others):
        if _POSITION.sub("", other_before + other_behind) != rest:
            raise UnknownStub("more than variables")
        variables |= more
    return before + "".join(f" {statement};" for statement in sorted(variables)) + behind


def registered_names(stub: str) -> list[str]:
    """The device's names for its kernels and variables."""
    return with_separate_registrations(stub)[1]


def with_separate_registrations(stub: str) -> tuple[str, list[str]]:
    """The stub, with a function for each kernel and variable that it registers, and their names on the device.

    It calls them through the table `REGISTRATIONS`, and leaves out any whose entry is empty.
    """
    callback = _CALLBACK.search(stub)
    if not callback:
        raise UnknownStub("no callback")
    handle, kept, functions, names = callback[1], "", [], list[str]()
    for statement in filter(None, map(str.strip, callback[2].split(";"))):
        if _FOR_THE_MODULE.fullmatch(statement):
            kept += f"{statement}; "
        elif entity := _KERNEL.fullmatch(statement) or _VARIABLE.fullmatch(statement):
            functions.append(f"static void kernelkiln_register_{len(names)}(void **{handle}) {{ {statement}; }}\n")
            names.append(entity[1])
        else:
            raise UnknownStub(statement.partition("(")[0])
    entries = "".join(f"kernelkiln_register_{number}, " for number in range(len(names)))
    # The table is volatile, so that the compiler cannot know its entries and call them directly.
    table = f"static void (*volatile {REGISTRATIONS}[])(void **) = {{{entries}nullptr}};\n"
    loop = f"for (auto &kernelkiln_entry : {REGISTRATIONS}) {{ if (kernelkiln_entry) kernelkiln_entry({handle}); }}"
    own = f"static void __nv_cudaEntityRegisterCallback(void **{handle}) {{ {kept}{loop} }}"
    return "".join([stub[: callback.start()], *functions, table, own, stub[callback.end() :]]), names
