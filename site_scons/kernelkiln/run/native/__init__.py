"""The three small C programs of a run. They are built on first use, for this machine."""

import contextlib
import os
import re
import shutil
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import digest, file_digest, replacing
from kernelkiln.base.tools import tool_output

_SOURCES = Path(__file__).parent
# With no C library of its own, a library asks for no version of one, and so loads beside any glibc.
_LIBRARY_FLAGS = ("-shared", "-fPIC", "-nostdlib", "-fno-stack-protector", "-U_FORTIFY_SOURCE", "-Wl,-z,lazy")


class Programs(NamedTuple):
    """Where they are. Each source says what it does."""

    intercept: Path
    kills: Path
    front: Path

    @classmethod
    def within(cls, folder: Path) -> "Programs":
        return cls(folder / "kernelkiln-intercept.so", folder / "kernelkiln-kills.so", folder / "kernelkiln")


def _is_open_to_all(folder: Path) -> bool:
    return all(each.stat().st_mode & stat.S_IXOTH for each in (folder, *folder.parents) if each.exists())


def _homes(tools: Path, temporary: Path) -> Iterator[Path]:
    """Folders that outlast the run, as a server that the command starts may."""
    homes = [tools, temporary / f"kernelkiln-programs-{os.geteuid()}"]
    # The loader complains in each program that cannot read a preloaded library, and root's commands may change user.
    if os.geteuid() == 0:
        homes.sort(key=lambda home: not _is_open_to_all(home))
    return (home for home in homes if home == tools or _claim(home))


def _claim(folder: Path) -> bool:
    """Make a folder in a place where anybody may write. False if somebody else has."""
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        if stat.S_ISDIR(folder.lstat().st_mode) and folder.lstat().st_uid == os.geteuid():
            folder.chmod(0o755)
            return True
    return False


def _build(programs: Programs, environ: Mapping[str, str]) -> None:
    compiler = next(filter(None, (shutil.which(name, path=environ.get("PATH")) for name in ("gcc", "cc", "g++"))), None)
    for name, path in programs._asdict().items():
        if not path.exists():
            if compiler is None:
                raise KilnError("there is no gcc on PATH")
            flags = () if path == programs.front else _LIBRARY_FLAGS
            with replacing(path) as partial:
                source = _SOURCES / f"{name}.c"
                tool_output([compiler, "-x", "c", "-O1", "-pipe", *flags, source, "-o", partial], environ)
                partial.chmod(0o755)
            path.parent.chmod(0o755)


def find_programs(tools: Path, temporary: Path, environ: Mapping[str, str]) -> Programs:
    sources = [file_digest(path) for path in sorted(_SOURCES.glob("*.[ch]"))]
    name = f"run-{digest(sources, os.uname().machine, os.confstr('CS_GNU_LIBC_VERSION'))[:16]}"
    for home in _homes(tools, temporary):
        programs = Programs.within(home / name)
        # The loader splits its list of libraries at spaces and colons.
        if not re.search(r"[\s:$]", str(home)):
            with contextlib.suppress(OSError):
                if not all(map(Path.exists, programs)):
                    programs.front.parent.mkdir(parents=True, exist_ok=True)
                    if not os.access(programs.front.parent, os.W_OK):
                        continue
                    _build(programs, environ)
                # This is false where the folder is mounted noexec.
                if os.access(programs.front, os.X_OK):
                    return programs
    raise KilnError(f"no program can be built and run in {tools} or {temporary}; name another folder with tools=")
