"""What an audit looks at: a build folder, or an unpacked wheel."""

import shutil
import zipfile
import zlib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from kernelkiln.base.errors import KilnError
from kernelkiln.base.quantities import GIB, show_size
from kernelkiln.library.contents import LinkRole
from kernelkiln.library.layout import RECORD
from kernelkiln.library.record import LibraryRecord, Record, read_record

MAX_UNPACKED_BYTES = 64 * GIB


@dataclass(frozen=True)
class Contents:
    """`libraries` are those that must be here. `wheel_bytes` and `platform_tags` are set for a wheel."""

    title: str
    record: Record
    libraries: list[tuple[LibraryRecord, Path]]
    wheel_bytes: int | None = None
    platform_tags: tuple[str, ...] = ()


def library_path(python: Path, record: Record, library: LibraryRecord) -> Path:
    return (
        python / library.file
        if library.role is LinkRole.MODULE
        else python / record.library / "kernels/_lib" / library.file
    )


def of_build(build: Path, library: str = "*") -> Contents:
    path = next(iter(sorted(build.glob(f"python/{library}/kernels/{RECORD}"))), build / "python" / RECORD)
    record = read_record(path)
    return Contents(
        str(build), record, [(lib, library_path(build / "python", record, lib)) for lib in record.libraries]
    )


def of_wheel(wheel: Path, folder: Path) -> Contents:
    try:
        tags = parse_wheel_filename(wheel.name)[3]
        with zipfile.ZipFile(wheel) as archive:
            if sum(member.file_size for member in archive.infolist()) > min(
                MAX_UNPACKED_BYTES, shutil.disk_usage(folder).free
            ):
                raise KilnError(
                    f"{wheel} unpacks to more than {show_size(MAX_UNPACKED_BYTES)}, or than {folder} has free"
                )
            names = [name for name in archive.namelist() if name.endswith((".so", ".json"))]
            records = [archive.extract(name, folder) for name in names if fnmatchcase(name, "*/kernels/record*.json")]
            archive.extractall(folder, names)
    except (InvalidWheelFilename, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise KilnError(f"{wheel} is not a valid wheel ({error}); name a .whl file or a build folder") from None
    if not records:
        raise KilnError(f"{wheel} was not made by kernelkiln: it has no kernels/{RECORD}")
    record = read_record(Path(records[0]))
    here = [library for library in record.libraries if not (record.split and library.role is LinkRole.ARCH)]
    libraries = [(library, library_path(folder, record, library)) for library in here]
    return Contents(wheel.name, record, libraries, wheel.stat().st_size, tuple(sorted({tag.platform for tag in tags})))
