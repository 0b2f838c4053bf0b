"""The preprocessed text that the members of a unit share."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from kernelkiln.sharing.fusing.addresses import decays, has_own_address, named_values
from kernelkiln.sharing.fusing.declarations import Declaration, Form, read_outline, specialises_one_of, takes_classes
from kernelkiln.sharing.fusing.state import holds_own_state, is_internal, runs_at_start
from kernelkiln.sharing.fusing.tokens import Unreadable

# The compiler's, the toolkit's, CUTLASS's, PyTorch's and Python's own headers are megabytes long, and are not parsed.
# State in them is found in the object instead. CUDA's libraries may lie apart from nvcc, as pip or conda put them.
_LIBRARY_PATH = re.compile(
    r"^/usr/(?:include|lib\w*)/|/sysroot/usr/include/|/lib\w*/(?:gcc|clang)/|/torch/include/"
    r"|/include/(?:c\+\+|cutlass|cute|python3[\w.]*)/"
    r"|(?:^|/)(?:nvidia/cu\w+|targets/\w+-linux)/include/"
)
_LINE_MARKER = re.compile(r'\n# \d+ "((?:\\.|[^"\\\n])*)"[^\n]*')
_OPENED_NAMESPACE = re.compile(r"namespace\b([^{};=]*)")
# A declaration's type and attributes are taken to be no longer than this.
_MOST_HEAD_CHARACTERS = 400


def is_library_path(path: str) -> bool:
    return bool(_LIBRARY_PATH.search(path))


class Headers:
    """The project's own headers as declarations, and the libraries' as text."""

    def __init__(self, text: str, library_folders: Sequence[str]) -> None:
        @functools.cache
        def is_own_file(path: str) -> bool:
            return not (path.startswith(tuple(library_folders)) or is_library_path(path))

        pieces = _LINE_MARKER.split("\n" + text)
        parts = list(zip(pieces[1::2], pieces[2::2], strict=True))
        self._own_parts = [(path, part) for path, part in parts if is_own_file(path)]
        self._library_text = "".join(part for path, part in parts if not is_own_file(path))
        self.outline = read_outline(pieces[0] + "".join(part for _, part in self._own_parts))
        self._library_calls: dict[str, bool] = {}
        self._by_name: dict[str, list[Declaration]] = defaultdict(list)
        for declaration in self.outline.declarations:
            for name in declaration.names:
                self._by_name[name].append(declaration)

    def named(self, name: str) -> Sequence[Declaration]:
        return self._by_name.get(name, ())

    def reached(
        self, names: Iterable[str], follow: Callable[[Declaration], bool] = lambda _: True
    ) -> tuple[set[str], list[Declaration]]:
        """All the names and declarations that code with these names can lead to."""
        seen, pending = set(names), list(names)
        declarations: dict[int, Declaration] = {}
        while pending:
            for declaration in self.named(pending.pop()):
                if id(declaration) not in declarations:
                    declarations[id(declaration)] = declaration
                    new = declaration.mentions - seen if follow(declaration) else set()
                    seen |= new
                    pending += new
        return seen, list(declarations.values())

    @functools.cached_property
    def mentions(self) -> set[str]:
        return {name for declaration in self.outline.declarations for name in declaration.mentions}

    @functools.cached_property
    def nameless(self) -> list[Declaration]:
        """What code can reach without naming it."""
        return [d for d in self.outline.declarations if d.form in (Form.OPERATOR, Form.UNKNOWN) or self._extends(d)]

    def _extends(self, declaration: Declaration) -> bool:
        """A library's template may use the project's specialisation of it, or find its overload."""
        if declaration.is_specialisation:
            return not specialises_one_of(declaration, (d for name in declaration.names for d in self.named(name)))
        return declaration.form is Form.FUNCTION and declaration.names[0] in ("swap", "begin", "end", "get")

    @functools.cached_property
    def called_back(self) -> list[Declaration]:
        """The functions that a library's template could find through their arguments."""
        return [d for d in self.outline.declarations if takes_classes(d) and self.library_calls(d.names[0])]

    @functools.cached_property
    def state(self) -> dict[int, Declaration]:
        """The declarations that hold state of which each file has its own copy, by their identity."""

        def has_mutable_member(variable: Declaration) -> bool:
            is_deduced = not variable.mentions.isdisjoint(("auto", "decltype"))
            names, _ = self.reached(variable.mentions, lambda d: is_deduced or d.form in (Form.TYPE, Form.ALIAS))
            return "mutable" in names

        return {
            id(declaration): declaration
            for declaration in self.outline.declarations
            if holds_own_state(declaration)
            or (declaration.form is Form.VARIABLE and is_internal(declaration) and has_mutable_member(declaration))
        }

    @functools.cached_property
    def _with_own_address(self) -> dict[str, Declaration]:
        return {name: d for d in self.outline.declarations if has_own_address(d) for name in d.names}

    def addressed(self, code: Iterable[Declaration]) -> dict[str, Declaration]:
        """The declarations that have another address in each file, and whose address this code takes."""
        known = self._with_own_address
        users = (user for user in code if not known.keys().isdisjoint(user.mentions.difference(user.names)))
        values = (value for user in users for value in named_values([*user.pieces, ";"]))
        return {name: known[name] for name, is_taken in values if name in known and (is_taken or decays(known[name]))}

    @functools.cached_property
    def run_at_start(self) -> list[Declaration]:
        """What runs once for each file that includes it."""
        each_file = (d for d in self.outline.declarations if is_internal(d) or d.form is not Form.VARIABLE)
        return [declaration for declaration in each_file if runs_at_start(declaration, self.named)]

    @functools.cached_property
    def namespace_names(self) -> set[str]:
        in_libraries = re.findall(r"\w+", " ".join(_OPENED_NAMESPACE.findall(self._library_text)))
        return {*in_libraries, *self.outline.inline_names, *(name for path in self.outline.namespaces for name in path)}

    def library_calls(self, name: str) -> bool:
        """Whether a library calls this name without qualifying it, so that a later overload could be chosen."""
        if name not in self._library_calls:
            call = rf"{re.escape(name)}(?<![\w.>:]{re.escape(name)})\s*[(<]"
            self._library_calls[name] = name in self._library_text and bool(re.search(call, self._library_text))
        return self._library_calls[name]

    def library_variables(self, name: str) -> list[Declaration]:
        """The libraries' declarations of a variable of this name that are static, or stand at the start of a line."""
        text, found = self._library_text, []
        for match in re.finditer(rf"{re.escape(name)}(?<!\w{re.escape(name)})\s*[=;({{\[,]", text):
            head = re.split(r"[;{}]", text[max(match.start() - _MOST_HEAD_CHARACTERS, 0) : match.start()])[-1]
            if re.match(r"\s*\n\w", head) or re.search(r"\bstatic\b", head):
                try:
                    declarations = read_outline(head + text[match.start() : text.find(";", match.start())]).declarations
                except Unreadable:
                    continue
                is_function = match[0].endswith("(") and not re.search(r"\bconst(?:expr)?\b", head)
                found += [d for d in declarations if d.form is Form.VARIABLE and name in d.names and not is_function]
        return found

    def file_of(self, declaration: Declaration) -> str:
        """The first of the project's headers that has the declaration's name."""
        word = re.compile(rf"\b{re.escape((declaration.names or declaration.tokens)[0])}\b")
        return next((path for path, part in self._own_parts if word.search(part)), "")
