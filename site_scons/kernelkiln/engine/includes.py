"""What items include, as far as their text shows it without a preprocessor."""

import contextlib
import functools
import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from kernelkiln.base.files import stamp
from kernelkiln.compilers.gcc.lookups import SYSTEM_FOLDERS, Directives, Lookup, read_directives
from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.items import Item, Kind, Recipe
from kernelkiln.plan.costs import Weight
from kernelkiln.plan.own_text import OwnText, read_own_text
from kernelkiln.sharing.fusing.prologue import read_source, split_source

MAX_FILES = 2000
MAX_FUSED_FILE_BYTES = 2**20
HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc", ".ipp", ".def")
_LIBRARIES = (
    (Weight.CUTLASS, re.compile(r"cutlass/(?:gemm|conv|epilogue)/.*(?:\.hpp|sm90|sm100)|cute/(?:tensor|atom|algo)")),
    (Weight.TORCH, re.compile(r"torch/(?!library)|ATen/ATen\.h")),
    (Weight.CUTLASS_2, re.compile(r"(?:cutlass|cute)/")),
    (Weight.CCCL, re.compile(r"(?:cub|thrust|pybind11|ATen|c10|torch)/")),
)
_DEVICE_CODE = re.compile(r"__global__|__device__|_DEVICE\b")
_PYTORCH = re.compile(r"torch/(?!library)|ATen/")
# These begin by including torch/all.h.
_SAME_START = dict.fromkeys(("torch/extension.h", "torch/torch.h", "torch/python.h"), "torch/all.h")
_directives: dict[str, tuple[list[int] | None, Directives]] = {}


def directives_of(path: str) -> Directives:
    """Each file is read once in a process, unless it changes."""
    now = stamp(path)
    if path not in _directives or _directives[path][0] != now:
        try:
            _directives[path] = now, read_directives(read_source(path))
        except OSError:
            return Directives()
    return _directives[path][1]


@dataclass(frozen=True)
class HeaderSurvey:
    """How heavy an item's headers are. Conditionals are not evaluated, so an `unfound` header is only a suspect.

    `device_code_bytes` is the size of those among the project's that have code for the device.
    """

    weight: Weight
    may_use_cutlass: bool
    unfound: tuple[str, ...]
    device_code_bytes: int = 0


class Includes:
    """A quick look at a workspace's items.

    The `promised` files count as there, though they are yet to be built. The `hidden` ones count as not there.
    """

    def __init__(self, workspace: Workspace, promised: Collection[str] = (), hidden: Collection[str] = ()) -> None:
        self._hidden = hidden
        self._workspace, self._absolute, self._promised = workspace, workspace.paths.absolute, promised
        self._found: dict[tuple[str, str | None, tuple[str, ...]], str | None] = {}
        self._surveys: dict[object, HeaderSurvey] = {}
        self._own_headers: dict[object, frozenset[str]] = {}
        self._prologues: dict[str, str | None] = {}
        self._own_texts: dict[str, OwnText] = {}

    def prologue(self, item: Item) -> str | None:
        """What the item starts with, or None if it is compiled alone in any case."""
        if item.recipe.limit == 1 or not item.recipe.kind.is_cuda:
            return None
        if not item.source:
            return item.recipe.preamble
        if item.source not in self._prologues:
            path, split = self._absolute(item.source), None
            if os.path.isfile(path) and os.path.getsize(path) <= MAX_FUSED_FILE_BYTES:
                split = split_source(read_source(path), item.source)
            self._prologues[item.source] = split.prologue if split else None
        return self._prologues[item.source]

    def own_text(self, item: Item) -> OwnText:
        if item.recipe.kind is not Kind.CUDA_FILE:
            return OwnText()
        if item.source not in self._own_texts:
            path = self._absolute(item.source)
            is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
            text = read_source(path) if is_readable and os.path.getsize(path) <= MAX_FUSED_FILE_BYTES else ""
            self._own_texts[item.source] = read_own_text(text)
        return self._own_texts[item.source]

    def likeness(self, item: Item) -> tuple[Recipe, str | None, str]:
        """Equal for items that may share a unit."""
        prologue = self.prologue(item)
        return item.recipe, prologue, item.source if prologue is None else os.path.dirname(item.source)

    def pytorch_start(self, item: Item) -> tuple[str, ...]:
        """The libraries' headers that a CUDA file includes, in order, up to PyTorch's. Empty if it has none of those.

        Files that agree in this begin with much the same text.
        """
        if item.recipe.kind is not Kind.CUDA_FILE or item.recipe.runs_whole:
            return ()
        names: dict[str, None] = {}
        visited: set[str] = set()
        pending = [(beside, lookup) for beside, found in self._starts(item) for lookup in found.lookups][::-1]
        while pending and len(visited) < MAX_FILES:
            beside, lookup = pending.pop()
            path = self._find(lookup.name, beside if lookup.quoted else None, item.recipe.search_folders)
            if path and _PYTORCH.match(lookup.name) and not lookup.probe:
                return (*names, _SAME_START.get(lookup.name, lookup.name))
            if not path or not self._is_own(lookup.name, path):
                names[lookup.name] = None
            elif path not in visited:
                visited.add(path)
                pending += [(os.path.dirname(path), inner) for inner in reversed(directives_of(path).lookups)]
        return ()

    def _is_own(self, name: str, path: str) -> bool:
        """NVIDIA's installer makes `include` a link, and builds pass either name."""
        workspace, toolkit = self._workspace, self._workspace.toolkit
        toolkits = (*toolkit.include_dirs, f"{toolkit.root}/include/")
        foreign = (*toolkits, *SYSTEM_FOLDERS, workspace.paths.roots.get("@python", "@"))
        return not path.startswith(foreign) and not _library_of(name)

    def _find(self, name: str, beside: str | None, folders: tuple[str, ...]) -> str | None:
        if (name, beside, folders) not in self._found:
            places = folders if beside is None else (beside, *folders)
            paths = (os.path.normpath(os.path.join(self._absolute(place), name)) for place in places)
            there = (path for path in paths if path in self._promised or os.path.isfile(path))
            self._found[name, beside, folders] = next((path for path in there if path not in self._hidden), None)
        return self._found[name, beside, folders]

    def _starts(self, item: Item) -> list[tuple[str | None, Directives]]:
        recipe = item.recipe
        forced = Directives(tuple(Lookup(name, quoted=True) for name in recipe.forced_includes))
        if item.source:
            return [("", forced), (os.path.dirname(item.source), directives_of(self._absolute(item.source)))]
        return [("", forced), (None, read_directives(recipe.preamble + item.text))]

    def _walk(self, items: Iterable[Item], visited: set[str]) -> Iterator[tuple[str, str | None]]:
        """Each name that the project's own files look for, and where it is. A name that a macro computes is empty."""
        for item in items:
            pending = self._starts(item)
            while pending:
                beside, directives = pending.pop()
                if directives.computes_include:
                    yield "", None
                for name, quoted, probe in directives.lookups:
                    path = self._find(name, beside if quoted else None, item.recipe.search_folders)
                    if path or not probe:
                        yield name, path
                    if path and path not in visited and self._is_own(name, path):
                        visited.add(path)
                        pending.append((os.path.dirname(path), directives_of(path)))

    def own_headers(self, item: Item) -> frozenset[str]:
        """The project's headers that an item may include."""
        likeness = self.likeness(item)
        if likeness not in self._own_headers:
            visited: set[str] = set()
            for _ in self._walk([item], visited):
                if len(visited) > MAX_FILES:
                    break
            self._own_headers[likeness] = frozenset(visited)
        return self._own_headers[likeness]

    def survey(self, item: Item) -> HeaderSurvey:
        likeness = self.likeness(item)
        if likeness not in self._surveys:
            visited, weights, unfound, unsure = set[str](), set[Weight | None](), dict[str, None](), False
            for name, path in self._walk([item], visited):
                weights.add(_library_of(name))
                unsure = unsure or not name or len(visited) > MAX_FILES
                if path is None and "." in name:
                    unfound[name] = None
                if len(visited) > MAX_FILES:
                    break
            kind = item.recipe.kind
            weight = next((w for w, _ in _LIBRARIES if w in weights), Weight.LIGHT if kind.is_cuda else Weight.HOST)
            if kind is Kind.C_FILE:
                weight = Weight.HOST
            elif kind is Kind.OFFLOADING_FILE and weight is Weight.HOST:
                weight = Weight.CCCL
            elif kind is Kind.CXX_FILE and weight in (Weight.CUTLASS, Weight.TORCH):
                weight = Weight.HOST_TORCH
            elif weight is Weight.CUTLASS and Weight.TORCH in weights:
                weight = Weight.TORCH_AND_CUTLASS
            cutlass = unsure or bool(unfound) or not weights.isdisjoint({Weight.CUTLASS, Weight.CUTLASS_2})
            self._surveys[likeness] = HeaderSurvey(
                weight, cutlass, tuple(unfound), sum(map(_device_code_bytes, visited))
            )
        return self._surveys[likeness]

    def promised_to(self, items: Iterable[Item]) -> set[str]:
        """The promised files that the items are, name or include. A computed name may be any header on their path."""
        by_recipe: dict[Recipe, list[Item]] = {}
        for item in items:
            if item.source or item.recipe not in by_recipe or "include" in item.text:
                by_recipe.setdefault(item.recipe, []).append(item)
        needed: set[str] = set()
        for recipe, alike in by_recipe.items():
            needed.update(os.path.normpath(self._absolute(item.source)) for item in alike)
            found = dict(self._walk(alike, visited := set[str]()))
            needed.update(visited, filter(None, found.values()))
            if "" in found:
                places = {*recipe.search_folders, *(os.path.dirname(item.source) for item in alike if item.source)}
                folders = tuple(os.path.normpath(self._absolute(place)) + "/" for place in places)
                needed.update(p for p in self._promised if p.startswith(folders) and p.endswith(HEADER_SUFFIXES))
        return needed.intersection(self._promised)


@functools.lru_cache(MAX_FILES)
def _device_code_bytes(path: str) -> int:
    """It is only for a guess, so a header is not read again when it changes."""
    with contextlib.suppress(OSError):
        text = read_source(path)
        return len(text) if _DEVICE_CODE.search(text) else 0
    return 0


def _library_of(name: str) -> Weight | None:
    return next((weight for weight, pattern in _LIBRARIES if pattern.match(name)), None)
