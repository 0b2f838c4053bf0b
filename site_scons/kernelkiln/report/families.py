"""The template that a kernel is an instance of, as its author thinks of it.

A generic kernel such as `cutlass::device_kernel<Gemm<...>>` only calls a class or lambda that it is given as a template
argument. Its family is that argument's template. The kernel's signature shows whether it is such a wrapper.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from kernelkiln.report.names import signatures, template_of

_BRACKET_OR_COMMA = re.compile(r"operator(?:\(\)|\[\]|[<>=-]+)|[<>(){},]")
_VERSION_NAMESPACE = re.compile(r"\(anonymous namespace\)::|\b(?:CUB|THRUST)_\d\w*::")
_LAMBDA = "::{lambda"
_NUMBER_OR_BUILTIN = re.compile(r"[-(&\d]|(?:true|false|void|bool|char|short|int|long|float|double|(?:un)?signed)\b")
# A name does not tell whether its class can be called, so the usual kinds of plain data are listed.
_DATA = re.compile(
    r"(?:std|cuda::std|cute)::.*|(?:.*::)?(?:__\w*(?:half|float|int128|nv_fp)\w*|(?:u?(?:char|short|int|long)|float|double)\d"
    r"|B?Float\w*|Half|complex|\w*(?:half|float|int)\w*_t|Array"
    r"|\w*(?i:params|args|arguments|traits|config|policy|layout|shape|tile|metadata|accessor|iterator|_ptr))"
)


class Family(NamedTuple):
    """`wrapper` is the generic kernel that runs it, if one does."""

    name: str
    wrapper: str = ""

    def __str__(self) -> str:
        return f"{self.name} (run by {self.wrapper})" if self.wrapper else self.name


class _Name(NamedTuple):
    """A demangled name: its `path` without any brackets, and what its first `<>` and its first `()` list."""

    path: str
    arguments: list[str]
    parameters: list[str]


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> _Name:
    path, start, opened, lists = "", 0, list[str](), dict[str, list[str]]()
    items: list[str] = []
    for token in _BRACKET_OR_COMMA.finditer(text):
        sign, before = token[0], slice(start, token.start())
        # In parentheses, `<` and `>` may be operators. Only the outermost ones need their commas told apart.
        if len(sign) > 1 or (sign in "<>" and "(" in opened[1:]):
            continue
        if sign in "<({":
            if not opened:
                path, start, items = path + text[before], token.end(), []
            opened.append(sign)
            continue
        if len(opened) == 1:
            items.append(text[before].strip())
            start = token.end()
        if sign != "," and opened and (opener := opened.pop()) and not opened:
            lists.setdefault(opener, list(filter(None, items)))
    return _Name(path + text[start:], lists.get("<", []), lists.get("(", []))


def _library(path: str) -> str:
    """Its outermost namespace. Thrust is built on CUB."""
    namespace = path.partition("::")[0] if "::" in path else ""
    return "cub" if namespace == "thrust" else namespace


def _may_be_called(argument: str) -> bool:
    is_plain = _NUMBER_OR_BUILTIN.match(argument) or argument.endswith(("*", "&"))
    return not is_plain and (_LAMBDA in argument.rpartition(">")[2] or not _DATA.fullmatch(_parse(argument).path))


def _own_name(argument: str) -> str:
    path = _parse(argument).path
    if not argument.endswith("}"):
        return path
    return "a lambda in " + "::".join(part for part in path.split("::") if part and not part.startswith("operator"))


def _users_functors(argument: str, library: str) -> Iterator[str]:
    """The classes and lambdas from outside the `library` that lie in its adapters."""
    name = _parse(argument)
    if library and _library(name.path) == library:
        for inner in filter(_may_be_called, name.arguments):
            yield from _users_functors(inner, library)
    else:
        yield argument


def _without_adapters(argument: str, library: str) -> str:
    """A library's adapter, such as `BinaryFunctor<float, Mul<float>>`, has one argument that can be called."""
    name = _parse(argument)
    inner = [each for each in name.arguments if each.endswith((">", "}")) and _may_be_called(each)]
    is_adapter = len(inner) == 1 and (len(name.arguments) == 1 or (library and _library(name.path) == library))
    return _without_adapters(inner[0], library) if is_adapter else argument


def _wrapped(kernel: _Name, is_shared: bool) -> str:
    """The argument that does the work, if one does. `is_shared` says that different templates are its first one."""
    library, parameters = _library(kernel.path), kernel.parameters
    classes = [each for each in kernel.arguments if _may_be_called(each)]
    # A type that the kernel also takes a pointer to is that of its elements.
    functors = [each for each in classes if each in parameters and not {f"{each}*", f"{each} const*"} & {*parameters}]
    if outside := next((found for each in functors for found in _users_functors(each, library)), ""):
        return _without_adapters(outside, "")
    if classes[:1] == kernel.arguments[:1] and classes:
        first, rest = classes[0], kernel.arguments[1:]
        takes_its_params = len(parameters) == 1 and parameters[0].startswith(f"{first}::")
        forwards_the_rest = len(rest) > 1 and rest == parameters
        if takes_its_params or forwards_the_rest or (is_shared and not rest):
            return _without_adapters(first, "")
    return _without_adapters(functors[0], library) if functors else ""


def families_of_signatures(by_kernel: Mapping[str, str]) -> dict[str, Family]:
    """For each kernel, given its demangled name with its result type and its parameters."""
    names = {
        kernel: _parse(_VERSION_NAMESPACE.sub("", text.removeprefix("void "))) for kernel, text in by_kernel.items()
    }
    first_arguments = defaultdict[str, set[str]](set)
    for name in names.values():
        first_arguments[name.path].update(_own_name(each) for each in name.arguments[:1] if _may_be_called(each))
    found = {}
    for kernel, name in names.items():
        wrapped = _wrapped(name, len(first_arguments[name.path]) > 1)
        found[kernel] = Family(_own_name(wrapped), name.path) if wrapped else Family(name.path)
    return found


def families_of(kernels: Iterable[str]) -> dict[str, Family]:
    """By their mangled names."""
    found = {kernel: Family(_VERSION_NAMESPACE.sub("", template_of(kernel))) for kernel in kernels}
    spelled = signatures(kernel for kernel in found if kernel.startswith("_Z"))
    return found | families_of_signatures({k: text for k, text in spelled.items() if text.startswith("void ")})
