"""Comparing a build's objects with what plain nvcc makes of each member alone."""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from kernelkiln.base.errors import ToolFailed
from kernelkiln.base.files import write_atomic
from kernelkiln.base.quantities import some
from kernelkiln.base.tools import run_tool
from kernelkiln.engine.compiler import prefix_maps, unit_text
from kernelkiln.engine.reuse import Ready
from kernelkiln.engine.workspace import Workspace
from kernelkiln.model.items import Item, Unit
from kernelkiln.toolkits.binary import Cuobjdump, Sass
from kernelkiln.toolkits.host_code import HostCode, read_host_code


@dataclass
class Comparison:
    """How much was compared, and each difference under its member's name."""

    kernels: int = 0
    symbols: int = 0
    differences: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Object:
    sass: Sass
    host: HostCode


def sass_differences(first: Sass, second: Sass) -> list[str]:
    return [
        f"{name[:150]} on {arch} "
        + ("has different SASS" if (arch, name) in first.keys() & second.keys() else "is in one build only")
        for arch, name in sorted(first.keys() | second.keys())
        if first.get((arch, name)) != second.get((arch, name))
    ]


def _member_differences(plain: _Object, ours: _Object) -> Iterator[str]:
    """Whether an inline function is emitted at all is the host compiler's choice, so only strong symbols must exist."""
    for (arch, name), bodies in plain.sass.items():
        if (arch, name) not in ours.sass:
            yield f"{name[:150]} on {arch} is missing"
        elif not bodies <= ours.sass[arch, name]:
            yield f"{name[:150]} on {arch} has different SASS"
    for name in sorted(plain.host.strong - ours.host.strong):
        yield f"the symbol {name[:150]} is missing"
    for name, content in plain.host.contents.items():
        if name in ours.host.contents and content != ours.host.contents[name]:
            yield f"{name[:150]} has different host {'code' if name in plain.host.functions else 'data'}"


def _unit_differences(members: Sequence[Item], plain: Sequence[_Object], ours: _Object) -> Iterator[str]:
    owners = defaultdict(list)
    for member, alone in zip(members, plain, strict=True):
        label = f"{member.name} ({member.source})" if member.source else member.node
        yield from (f"{label}: {text}" for text in _member_differences(alone, ours))
        for name in alone.host.own_state:
            owners[name].append(member.name)
    for name, names in owners.items():
        if len(names) > 1:
            yield f"{some(names)}: each has its own {name[:150]} alone, and they share one in their unit"
    if extra := sorted(ours.host.strong.difference(*(alone.host.strong for alone in plain))):
        yield f"{some([member.name for member in members])}: only their unit defines {some(extra)}"


class Verifier:
    """Compiles members with plain nvcc, and compares them with their units' objects."""

    def __init__(self, workspace: Workspace, tool: Cuobjdump) -> None:
        self._workspace, self._tool = workspace, tool

    def _read(self, path: Path, item: Item) -> _Object:
        return _Object(self._tool.sass(path) if item.recipe.targets else {}, read_host_code(path))

    def _plain(self, item: Item) -> _Object:
        """The same flags, and none of our steps."""
        workspace, source, maps = self._workspace, item.source, prefix_maps(self._workspace)
        if not source:
            path = workspace.folders.unit_source(Unit((item,)))
            write_atomic(path, unit_text(Unit((item,))))
            source = workspace.argument(path)
        if item.recipe.kind.is_cuda:
            maps = [f'-Xcompiler="{flag}"' for flag in maps if not re.search(r'[",$`\\]', flag)]
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "plain.o")
            rest = [*maps, "-c", os.path.join(".", source) if source[0] in "-@" else source, "-o", str(output)]
            result = run_tool([*item.recipe.command, *rest], workspace.environ, workspace.root)
            if result.returncode and item.recipe.fallback:
                result = run_tool([*item.recipe.fallback, *rest], workspace.environ, workspace.root)
            if result.returncode:
                raise ToolFailed(f"{item.name} does not compile alone", result.stdout)
            return self._read(output, item)

    def compare(self, units: Sequence[Ready], at_once: int) -> Comparison:
        result = Comparison()
        with ThreadPoolExecutor(at_once) as threads:
            alone = {ready.unit: threads.map(self._plain, ready.unit.members) for ready in units}
            for ready in units:
                members, plain = ready.unit.members, list(alone[ready.unit])
                ours = self._read(ready.stored.object, members[0])
                result.differences += _unit_differences(members, plain, ours)
                result.kernels += len(ours.sass)
                result.symbols += len(ours.host.strong)
        return result
