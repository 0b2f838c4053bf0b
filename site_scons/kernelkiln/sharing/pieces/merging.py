"""One module from the PTX of the pieces, with one copy of each variable and function."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from kernelkiln.compilers.gcc.mangling import short
from kernelkiln.compilers.nvcc.ptx import Module, Role, Statement, without_comments
from kernelkiln.sharing.pieces.texts import marked_in

# cicc numbers its strings, and the names of functions, in the order in which it meets them.
LITERALS = [
    re.compile(rf"({name}(?<![\w$]{name}){number})(?![\w$])")
    for name, number in ((r"\$str", r"(?:\$\d+)?"), ("__unnamed_", r"\d+"))
]
_LOCATION = re.compile(r"\n\t\.loc\t([^\n]*)")
_FILE_NUMBER = re.compile(r"(?:^|(?<=inlined_at ))\d+")
_FILE = re.compile(r"\.file\s+(\d+)\s+([^\n]*)")
_STRING_LABEL = re.compile(r"\$L__info_string\d+")
# These count through the whole module.
_NUMBERED_IN_MODULE = re.compile(
    r"(?:\$L__BB|\$L__func_begin|\$L__func_end|\$L__tmp|__local_depot|prototype_|\$L_brx_)\d+"
)
# cicc declares a shared variable inside a kernel if no other uses it.
_DEMOTED = re.compile(r"\t// demoted variable\n\t(\.shared [^;]*? ([^\s;\[]+)[\[\]\d]*;\n)")
SPECIALISED = "is not inlined, and is optimised for the callers in each piece"
_IN_ORDER = (Role.HEADER, Role.PROTOTYPE, Role.VARIABLE, Role.KERNEL, Role.FUNCTION, Role.ALIAS)


class NotDivisible(Exception):
    """The pieces cannot be shown to mean what the whole does. Its text says why."""


def _replaced(pattern: re.Pattern[str], text: str, other: Callable[[str], str]) -> list[str]:
    """The text around and in place of the pattern's one group. This is much faster than a call for each match."""
    parts = pattern.split(text)
    others = {found: other(found) for found in dict.fromkeys(parts[1::2])}
    parts[1::2] = map(others.__getitem__, parts[1::2])
    return parts


def _meaning(text: str) -> str:
    """Equal for two pieces' texts of the same code."""
    numbers: dict[str, int] = {}
    code = _NUMBERED_IN_MODULE.sub(lambda found: f"${numbers.setdefault(found[0], len(numbers))}", text)
    return "".join(without_comments(_LOCATION.sub("", code)).split())


class _Merged:
    """The module, as it grows."""

    def __init__(self) -> None:
        self._texts: dict[Role, dict[str, str]] = {role: {} for role in _IN_ORDER}
        # The new names and numbers, by the contents that they stand for.
        self._literals, self._files, self._strings = dict[str, str](), dict[str, str](), dict[str, str]()

    def _locations(self, module: Module) -> Callable[[str], str]:
        """What gives each of its `.loc` lines the merged module's numbers."""
        files = {
            file[1]: file[2]
            for role, _, text in module.statements
            if role is Role.FILE and (file := _FILE.search(text))
        }
        labels = {
            name: text.removeprefix(name).rstrip() for role, name, text in module.statements if role is Role.STRING
        }

        def file_number(found: re.Match[str]) -> str:
            """Inline PTX may name a number that cicc has not given."""
            return self._files.setdefault(files[found[0]], str(len(self._files) + 1)) if found[0] in files else found[0]

        def label(found: re.Match[str]) -> str:
            return self._strings.setdefault(labels[found[0]], f"$L__info_string{len(self._strings)}")

        def renumbered(line: str) -> str:
            return "\n\t.loc\t" + _STRING_LABEL.sub(label, _FILE_NUMBER.sub(file_number, line))

        return functools.cache(renumbered)

    def _statements(self, module: Module) -> Iterator[Statement]:
        """All but the marks, with the merged module's names."""
        names, locations = dict[str, str](), self._locations(module)
        for role, name, text in module.statements:
            if role not in _IN_ORDER or (role is Role.KERNEL and marked_in(text)):
                continue
            for pattern in LITERALS:
                if role is Role.VARIABLE and pattern.fullmatch(name):
                    contents = "".join(without_comments(self._with_names(text, names | {name: ""})).split())
                    names[name] = self._literals.setdefault(contents, f"$str${len(self._literals)}")
            text = "".join(_replaced(_LOCATION, self._with_names(text, names), locations))
            yield Statement(role, names.get(name, name), text)

    @staticmethod
    def _with_names(text: str, names: dict[str, str]) -> str:
        for pattern in LITERALS if names else ():
            text = "".join(_replaced(pattern, text, lambda name: names.get(name, name)))
        return text

    def _add(self, role: Role, name: str, text: str) -> None:
        first = self._texts[role].setdefault(name, text)
        if first != text and _meaning(first) != _meaning(text):
            what = SPECIALISED if role is Role.FUNCTION else "differs between pieces"
            raise NotDivisible(f"{short(name) if name else 'the start of the PTX'} {what}")

    def add(self, module: Module) -> None:
        """Functions come after the kernels, so each needs a prototype."""
        declared = {name for role, name, _ in module.statements if role is Role.PROTOTYPE}
        for role, name, text in self._statements(module):
            self._add(role, name, text)
            if role is Role.FUNCTION and name not in declared:
                self._add(Role.PROTOTYPE, name, text[: text.index("\n{")] + "\n;\n")

    def _share_shared_memory(self) -> None:
        kernels = self._texts[Role.KERNEL]
        demoted = {kernel: list(_DEMOTED.finditer(text)) for kernel, text in kernels.items()}
        users = Counter(found[2] for each in demoted.values() for found in each)
        for kernel, each in demoted.items():
            for found in (found for found in each if users[found[2]] > 1 or found[2] in self._texts[Role.VARIABLE]):
                self._add(Role.VARIABLE, found[2], found[1])
                kernels[kernel] = kernels[kernel].replace(found[0], "", 1)

    def text(self, kernels: Sequence[str]) -> str:
        if lacking := set(kernels) ^ self._texts[Role.KERNEL].keys():
            raise NotDivisible(f"the kernel {short(min(lacking))} is missing when it is compiled separately")
        self._texts[Role.KERNEL] = {name: self._texts[Role.KERNEL][name] for name in kernels}
        self._share_shared_memory()
        files = (f"\t.file\t{number} {file}\n" for file, number in self._files.items())
        strings = "".join(f"{label}{contents}\n" for contents, label in self._strings.items())
        section = f"\t.section\t.debug_str\n\t{{\n{strings}\t}}\n" if strings else ""
        return "".join([*(text for role in _IN_ORDER for text in self._texts[role].values()), *files, section])


def merged_ptx(kernels: Sequence[str], pieces: Sequence[Module]) -> str:
    """The `kernels` are those of the survey, in its order. What several pieces have must be the same in all."""
    merged = _Merged()
    for module in pieces:
        merged.add(module)
    return merged.text(kernels)
