"""The `ld` of a run under `cuda=`. It gives a run path to what links one of the toolkit's shared libraries.

No variable can do that. The linker ignores LD_RUN_PATH once a build passes `-rpath`, as CMake does, and LDFLAGS would
replace a Makefile's own default. Both would also reach links that have nothing to do with CUDA.
"""

import contextlib
import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

_NAMES = ("ld", "ld.bfd", "ld.gold", "ld.lld", "ld.mold")
_START = "import sys; del sys.path[0]; sys.path.append(sys.argv.pop(1)); from kernelkiln.run.linker import main; main()"
_UV_INSTALLS = {"install", "sync", "add"}


def write_wrappers(tools: Path, libraries: Path, environ: Mapping[str, str]) -> Path:
    """A folder for the start of PATH, with a wrapper for each linker that is installed."""
    from kernelkiln.base.files import digest, replacing

    # With -E, pip's build isolation does not hide this Python's packages.
    start = [sys.executable, "-E", "-c", _START, str(Path(__file__).parents[2]), str(libraries)]
    names = [name for name in _NAMES if shutil.which(name, path=environ.get("PATH"))]
    folder = tools / f"linker-{digest(start, names)[:12]}"
    for wrapper in (folder / name for name in names if not (folder / name).exists()):
        with replacing(wrapper) as partial:
            partial.write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.join([*start, str(wrapper)])} "$@"\n'))
            partial.chmod(0o755)
    return folder


def _opened(words: Sequence[str]) -> Iterator[str]:
    """With the words of response files in their place."""
    for word in words:
        inner = [word]
        if word.startswith("@") and os.path.isfile(word[1:]):
            with contextlib.suppress(OSError, ValueError):
                inner = shlex.split(os.fsdecode(Path(word[1:]).read_bytes()))
        yield from inner


def _values(words: Sequence[str], option: str) -> list[str]:
    pairs = zip(words, [*words[1:], ""], strict=True) if words else ()
    return [word.removeprefix(option) or following for word, following in pairs if word.startswith(option)]


def _shared_libraries(words: Sequence[str]) -> Iterator[str]:
    """The paths of those that a link names, directly or by `-l`."""
    yield from (word for word in words if ".so" in os.path.basename(word) and not word.startswith("-"))
    folders = _values(words, "-L")
    for name in _values(words, "-l"):
        files = [name[1:]] if name.startswith(":") else [f"lib{name}.so", f"lib{name}.a"]
        found = next(filter(os.path.exists, (os.path.join(folder, file) for folder in folders for file in files)), "")
        if ".so" in os.path.basename(found):
            yield found


def _is_for_other_machines() -> bool:
    """Whether this link is part of a wheel that pip or uv is not about to install."""
    import psutil

    from kernelkiln.run.processes import ancestry, parents_of

    for process in parents_of(os.getpid()):
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            is_pip = any(os.path.basename(word).rstrip("0123456789.") == "pip" for word in words[:4])
            if (is_pip and "install" in words) or (process.name() == "uv" and _UV_INSTALLS.intersection(words)):
                return False
    return ancestry(os.getpid(), os.getcwd(), top_pid=1).makes_wheel


def _run_path_options(words: Sequence[str], libraries: str) -> list[str]:
    folders = {os.path.realpath(os.path.dirname(path)) for path in _shared_libraries(words)}
    if os.path.realpath(libraries) not in folders or "-static" in words or _is_for_other_machines():
        return []
    has_own = any(word.startswith("-R") or word.partition("=")[0] in ("-rpath", "--rpath") for word in words)
    paths = ["" if has_own else os.environ.get("LD_RUN_PATH", ""), libraries]
    return [f"-rpath={path}" for path in paths if path]


def main() -> None:
    """Become the next linker on PATH. CMake remembers the wrapper, and may call it when it is not on PATH."""
    libraries, wrapper, *words = sys.argv[1:]
    own, name = os.path.split(wrapper)
    folders = os.get_exec_path()
    after = max(
        (n + 1 for n, folder in enumerate(folders) if os.path.realpath(folder) == os.path.realpath(own)), default=0
    )
    linker = shutil.which(name, path=os.pathsep.join(folders[after:]))
    if linker is None:
        sys.exit(f"kernelkiln: error: there is no {name} on PATH after {own}; install binutils, or add its folder")
    os.execv(linker, [linker, *words, *_run_path_options(list(_opened(words)), libraries)])
