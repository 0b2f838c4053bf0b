"""Checking that what was built is what was planned, and that it can be shipped."""

import importlib.util
import re
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from kernelkiln.base.quantities import count, parse_size, show_size, some
from kernelkiln.compilers.gcc import elf
from kernelkiln.compilers.nvcc.flags import is_relocatable, parse
from kernelkiln.frontends.manifest.launchers import entry_symbol
from kernelkiln.frontends.manifest.models import Release
from kernelkiln.library.contents import LinkRole
from kernelkiln.library.record import LibraryRecord, Record
from kernelkiln.model.arch import Target, named
from kernelkiln.model.version import Version
from kernelkiln.release import manylinux
from kernelkiln.release.contents import Contents
from kernelkiln.release.stubs import find_stubs
from kernelkiln.toolkits import catalog
from kernelkiln.toolkits.binary import Cuobjdump
from kernelkiln.toolkits.libraries import requirement

_SOURCE_PATH = re.compile(
    rb"(?<=[\0 ])/(?!usr/|dvs/)(?:[\w.+@ -]{1,255}/){1,40}[\w.+-]{1,255}\.(?:cuh?|h|hpp|inl|cpp|cc)\b"
)
_FOLDER = re.compile(rb"(?<![\w./@ +-])/(?!usr/|dvs/)[\w.+@ -]{1,255}(?:/[\w.+@ -]{1,255}){1,40}$")
_LINKER_SYMBOLS = frozenset({"_init", "_fini", "_edata", "_end", "__bss_start"})


@dataclass
class Audit:
    """`sizes` are bytes of objects by family and architecture. `gpus` say how each family runs on each GPU."""

    title: str
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    instances: int = 0
    size_bytes: int = 0
    tag: str = ""
    sizes: dict[str, dict[str, int]] = field(default_factory=dict)
    gpus: dict[str, dict[str, str]] = field(default_factory=dict)


def _device_problems(library: LibraryRecord, path: Path, tool: Cuobjdump, rules: Release) -> Iterator[str]:
    relocatable = any(is_relocatable(parse(group.flags)) for group in library.groups)
    expected: Counter[tuple[str, bool]] = Counter()
    for group in library.groups:
        for target in map(named, group.targets):
            # The device link joins relocatable units into one cubin, and keeps no PTX.
            expected[target.sm, False] += target.cubin * group.units
            expected[target.sm, True] += target.ptx * group.units * (not relocatable)
    images = Counter((image.arch, image.is_ptx) for image in tool.images(path)) if library.groups else Counter()
    for (arch, is_ptx), units in expected.items():
        if images[arch, is_ptx] < min(units, 1 if relocatable else units):
            held = ", ".join(sorted({f"{name} PTX" if ptx else name for name, ptx in images})) or "no device code"
            what = "PTX" if is_ptx else "cubin"
            missing = units - images[arch, is_ptx]
            yield f"the {arch} {what} is missing for {missing} of {count(units, 'unit')}; it has {held}"
    with tempfile.TemporaryDirectory() as folder:
        for cubin in tool.extract_cubins(path, Path(folder, "cubins")) if images else ():
            advice = "Declare the `arch` that it needs in kernel.toml, or list it in release.allow-empty"
            arch = cubin.suffixes[-2].lstrip(".")
            yield from (
                f"{stub} on {arch}. {advice}" for stub in find_stubs(cubin, tool, rules.allow_empty, relocatable)
            )
            yield from _path_problems(cubin)


def _path_problems(file: Path) -> Iterator[str]:
    folders = (match[0] for text in elf.debug_strings(file) if (match := _FOLDER.search(text)))
    if paths := sorted({found.decode() for found in (*_SOURCE_PATH.findall(file.read_bytes()), *folders)}):
        advice = "Build without -g, -G, -lineinfo and launcher=, from relative paths"
        yield f"it holds build paths: {some(paths, 2)}. {advice}"


def _symbol_problems(record: Record, library: LibraryRecord, symbols: elf.Symbols) -> Iterator[str]:
    planned = {entry_symbol(record.library, name) for name in library.instances}
    if missing := sorted(planned - symbols.exported):
        yield f"{count(len(missing), 'planned instance')} missing: {some(missing)}"
    exported = symbols.exported - planned - _LINKER_SYMBOLS
    # The device link defines a `__cudaRegisterLinkedBinary` for each of the library's own files.
    runtime = {name for name in exported if re.match(r"_*cuda(?!RegisterLinkedBinary)[A-Z]|libcudart", name)}
    if leaked := sorted(exported if library.role is LinkRole.ARCH else runtime):
        yield f"it leaks {count(len(leaked), 'symbol')} that should be hidden: {some(leaked)}"


def _find_external(name: str, folders: Sequence[str]) -> Path | None:
    torch = importlib.util.find_spec("torch")
    places = [*map(Path, folders), *([Path(torch.origin).with_name("lib")] if torch and torch.origin else [])]
    places += [folder for site in sys.path for folder in Path(site).glob("nvidia/*/lib")]
    places += [*Path("/usr/lib").glob("*-linux-gnu"), Path("/usr/lib64")]
    return next((place / name for place in places if (place / name).exists()), None)


class _Auditor:
    def __init__(self, contents: Contents, tool: Cuobjdump, rules: Release, library_dirs: Sequence[str]) -> None:
        self.contents, self.tool, self.rules, self.library_dirs = contents, tool, rules, library_dirs
        self.result = Audit(contents.title)
        self.own = {path.name: path for _, path in contents.libraries if path.exists()}
        self.needs = {path: elf.dynamic_needs(path) for path in self.own.values()}

    def link_problems(self, library: LibraryRecord, path: Path, symbols: elf.Symbols) -> Iterator[str]:
        record, needs = self.contents.record, self.needs[path]
        external = [
            *self.rules.external,
            *(manylinux.TORCH_LIBRARIES if record.torch else ()),
            *(own.file for own in record.libraries),
            *record.in_base_wheel,
        ]
        undefined = {
            name for name in symbols.unversioned if not (library.role is LinkRole.MODULE and re.match("_?Py", name))
        }
        for name in needs.libraries:
            is_required = requirement(name, Version(record.cuda).major) is not None
            if (
                not manylinux.is_system_library(name)
                and not is_required
                and not any(fnmatchcase(name, glob) for glob in external)
            ):
                yield f"it needs {name}, which manylinux systems lack. If users install it, list it in release.external"
            if undefined and (found := self.own.get(name) or _find_external(name, self.library_dirs)):
                undefined -= elf.dynamic_symbols(found).exported
            elif undefined:
                self.result.notes.append(f"{library.file}: {name} is not here, so its symbols were not checked")
                undefined.clear()
        if undefined:
            yield f"{count(len(undefined), 'undefined symbol')}: {some(sorted(undefined))}. Add to `sources` or `link`"
        if absolute := [folder for folder in needs.search_paths if not folder.startswith("$ORIGIN")]:
            yield f"it searches for libraries in a build path: {some(absolute)}. Use $ORIGIN in -rpath"

    def library_problems(self, library: LibraryRecord, path: Path) -> Iterator[str]:
        if not path.exists():
            yield f"the file is missing, with its cubins for {count(len(library.instances), 'instance')}"
            return
        symbols = elf.dynamic_symbols(path)
        yield from _symbol_problems(self.contents.record, library, symbols)
        yield from self.link_problems(library, path, symbols)
        yield from _device_problems(library, path, self.tool, self.rules)
        yield from _path_problems(path)

    def wheel_problems(self, max_bytes: int) -> Iterator[str]:
        contents, honest = self.contents, manylinux.honest_tags(self.needs.values())
        self.result.tag = honest[0]
        for tag in set(contents.platform_tags) - set(honest):
            yield f"its tag {tag} promises systems that it does not load on; the right tag is {honest[0]}"
        self.result.size_bytes = contents.wheel_bytes or sum(path.stat().st_size for path in self.own.values())
        if contents.wheel_bytes and contents.wheel_bytes > max_bytes:
            yield (
                f"the wheel has {show_size(contents.wheel_bytes)}, over the limit of {show_size(max_bytes)}. "
                "Set release.split = true, precompile less, or raise release.max-size"
            )

    def tabulate(self) -> None:
        targets: dict[str, list[Target]] = defaultdict(list)
        for group in (group for library, _ in self.contents.libraries for group in library.groups):
            sizes, arch = self.result.sizes.setdefault(group.family, {}), " ".join(group.targets) or "host"
            sizes[arch] = sizes.get(arch, 0) + group.size_bytes
            self.result.instances += len(group.instances)
            targets[group.family] += map(named, group.targets)
        cuda = self.contents.record.cuda
        for family, built in targets.items():
            fits = {gpu: min(filter(None, (t.fit(gpu, cuda) for t in built)), default="-") for gpu in catalog.GPUS}
            self.result.gpus |= {family: {f"sm_{gpu}": fit for gpu, fit in fits.items()}} if built else {}


def audit(contents: Contents, tool: Cuobjdump, rules: Release, library_dirs: Sequence[str] = ()) -> Audit:
    auditor = _Auditor(contents, tool, rules, library_dirs)
    result = auditor.result
    for library, path in contents.libraries:
        result.problems += dict.fromkeys(f"{library.file}: {text}" for text in auditor.library_problems(library, path))
    result.problems += auditor.wheel_problems(parse_size(rules.max_size))
    if contents.record.profile != "release":
        (result.problems if contents.wheel_bytes else result.notes).append(
            f"it was built with profile={contents.record.profile}"
        )
    auditor.tabulate()
    return result
