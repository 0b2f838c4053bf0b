"""Finding the lazy files in what a user names: a program, a library, an archive, a wheel, a folder or a package."""

import contextlib
import importlib.metadata
import importlib.util
import mmap
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.sharing.lazy.embedding import is_lazy
from kernelkiln.sharing.lazy.records import Payload, payloads_of, records_in

# A thin archive has a table of its members' paths.
_MEMBER = re.compile(rb"^(.+)/$", re.MULTILINE)
_BINARY = re.compile(r"\.(?:so(?:\.\d+)*|a|o)$")


def _in_data(data: bytes | mmap.mmap) -> list[Payload]:
    return payloads_of(records_in(data)) if is_lazy(data) else []


def _in_file(path: Path) -> Iterator[Payload]:
    if path.suffix in (".whl", ".zip"):
        try:
            with zipfile.ZipFile(path) as archive:
                for name in filter(_BINARY.search, archive.namelist()):
                    yield from _in_data(archive.read(name))
        except (zipfile.BadZipFile, zlib.error) as error:
            raise KilnError(f"it is no whole wheel: {error}") from None
    elif path.is_file() and path.stat().st_size:
        with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield from _in_data(data)
            for member in _MEMBER.findall(data) if data[:8] == b"!<thin>\n" else ():
                yield from _in_file(path.parent / os.fsdecode(member))


def _installed(name: str) -> list[Path]:
    """The files of a distribution, which may lie outside its packages, and the place of a module. None is imported."""
    paths = []
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, ValueError):
        paths += [Path(file.locate()) for file in importlib.metadata.files(name) or () if _BINARY.search(file.name)]
    if spec := name.isidentifier() and importlib.util.find_spec(name):
        paths += map(Path, spec.submodule_search_locations or filter(None, [spec.origin]))
    return paths


def _files_in(place: Path) -> list[Path]:
    found = sorted(place.rglob("*")) if place.is_dir() else []
    return [path for path in found if _BINARY.search(path.name) or os.access(path, os.X_OK)] or [place]


def payloads_in(name: str, cwd: Path) -> list[Payload]:
    """Raises `KilnError` if there is none. A checkout often has a folder with its package's name, so both count."""
    places = [cwd / name] * (cwd / name).exists() + ([] if "/" in name or (cwd / name).is_file() else _installed(name))
    if not places:
        raise KilnError(f"{name} is no file or folder, and no package of the Python that runs kernelkiln")
    payloads: list[Payload] = []
    for path in (path for place in places for path in _files_in(place)):
        try:
            payloads += _in_file(path)
        except KilnError as error:
            raise KilnError(f"{path}: {error}") from None
    if not payloads:
        raise KilnError(f"{name} has no deferred kernels; only `kernelkiln run lazy=1` makes those")
    return payloads
