"""A quick look at what code includes, without a preprocessor: how heavy it is, and what may be missing."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kernelkiln.codegen.unit import preamble
from kernelkiln.driver.context import Context
from kernelkiln.driver.recipes import Commands
from kernelkiln.plan.costs import Weight
from kernelkiln.plan.flags import pairs
from kernelkiln.plan.model import Instance, Kind

MAX_FILES = 2000
MAX_FILE_BYTES = 2**20
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:"([^"\n\0]+)"|<([^>\n\0]+)>|(\w+))', re.MULTILINE)
_SYSTEM_FOLDERS = ("/usr/include", "/usr/local/include", f"/usr/include/{os.uname().machine}-linux-gnu")
_LIBRARIES = (
    (Weight.CUTLASS, re.compile(r"cutlass/(?:gemm|conv|epilogue)/.*(?:\.hpp|sm90|sm100)|cute/(?:tensor|atom|algo)")),
    (Weight.TORCH, re.compile(r"torch/(?!library)|ATen/ATen\.h")),
    (Weight.CUTLASS_2, re.compile(r"(?:cutlass|cute)/")),
    (Weight.CCCL, re.compile(r"(?:cub|thrust|pybind11|ATen|c10|torch)/")),
)


@dataclass(frozen=True)
class Sight:
    """Conditionals are not evaluated, so an `unfound` header is only a suspect."""

    weight: Weight
    may_use_cutlass: bool
    unfound: tuple[str, ...]


class Includes:
    def __init__(self, context: Context, commands: Commands) -> None:
        self._context, self._commands = context, commands
        self._names: dict[str, list[str]] = {}
        self._found: dict[tuple[str, str, tuple[str, ...]], str | None] = {}
        self._sights: dict[object, Sight] = {}

    def _names_in_file(self, path: str) -> list[str]:
        if path not in self._names:
            try:
                with open(path, errors="replace") as stream:
                    self._names[path] = _names_in(stream.read(MAX_FILE_BYTES).removeprefix("\ufeff"))
            except OSError:
                self._names[path] = []
        return self._names[path]

    def _find(self, name: str, beside: str, folders: tuple[str, ...]) -> str | None:
        if (name, beside, folders) not in self._found:
            paths = (os.path.normpath(os.path.join(folder, name)) for folder in (beside, *folders))
            self._found[name, beside, folders] = next(filter(os.path.isfile, paths), None)
        return self._found[name, beside, folders]

    def of(self, instance: Instance) -> Sight:
        """Instances that may share a unit share one sight."""
        recipe = instance.recipe
        own_file = instance.source if recipe.limit == 1 else ""
        if (recipe, own_file) not in self._sights:
            places, root = self._context.places, str(self._context.root)
            path = os.path.join(root, own_file)
            names = self._names_in_file(path) if own_file else _names_in(preamble(recipe))
            forced = [value for name, value in pairs(recipe.options.flags) if name.endswith("-include") and value]
            beside = os.path.dirname(path) if own_file else os.path.join(root, recipe.folder)
            starts = [(name, beside) for name in names] + [(name, root) for name in forced]
            folders = [places.real(folder) for folder in self._commands[recipe].include]
            lightest = Weight.LIGHT if recipe.kind.uses_nvcc else Weight.HOST
            sight = self._walk(starts, folders, lightest)
            if recipe.kind is Kind.C_FILE or (not recipe.kind.uses_nvcc and sight.weight is Weight.CUTLASS):
                sight = Sight(Weight.HOST if recipe.kind is Kind.C_FILE else Weight.TORCH, True, sight.unfound)
            self._sights[recipe, own_file] = sight
        return self._sights[recipe, own_file]

    def _walk(self, starts: Iterable[tuple[str, str]], include: Sequence[str], lightest: Weight) -> Sight:
        system = (*self._context.toolkit.include_dirs, *_SYSTEM_FOLDERS)
        foreign = (*system, *(folder for name, folder in self._context.places.folders.items() if name == "@python"))
        folders = (*include, *system)
        pending, visited = list(starts), set[str]()
        weights, unfound, computed = set[Weight](), dict[str, None](), False
        while pending and len(visited) < MAX_FILES:
            name, beside = pending.pop()
            computed = computed or not name
            library = next((weight for weight, pattern in _LIBRARIES if pattern.match(name)), None)
            path = self._find(name, beside, folders) if name else None
            if path is None and "." in name:
                unfound[name] = None
            if library:
                weights.add(library)
            elif path and path not in visited and not path.startswith(foreign):
                visited.add(path)
                pending += [(inner, os.path.dirname(path)) for inner in self._names_in_file(path)]
        weight = next((weight for weight, _ in _LIBRARIES if weight in weights), lightest)
        cutlass = bool(weights & {Weight.CUTLASS, Weight.CUTLASS_2}) or computed or bool(unfound or pending)
        return Sight(weight, cutlass, tuple(unfound))


def _names_in(text: str) -> list[str]:
    """An include that a macro computes gives an empty name."""
    return [quoted or angled for quoted, angled, _ in _INCLUDE.findall(text)]
