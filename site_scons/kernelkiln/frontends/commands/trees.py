"""The folders of a build that differ from one copy of it to the next, such as pip's temporary ones.

A wrong guess costs only cache hits, since every file is compared by its contents under these names.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from kernelkiln.compilers.arguments import words_of
from kernelkiln.frontends.commands.command import CompileCommand

_PROJECT_FILES = ("pyproject.toml", "setup.py")
_PATH = re.compile(r"""(?:^|(?<=^-[IL])|(?<=^-isystem)|(?<=[=,"]))/[^,"]*""")
_IN_AN_ENVIRONMENT = {
    # The environments that pip, uv and `build` make for one build.
    "@isolated": re.compile(r".*?/(?:pip-build-env-\w+|builds-v\d+/\.tmp\w+|build-env-\w+)"),
    "@packages": re.compile(r".*?/(?:site|dist)-packages(?=/|$)"),
    "@interpreter": re.compile(r".*/include/python\d\.\d+t?(?=/|$)"),
}
_ENVIRONMENTS = (*_IN_AN_ENVIRONMENT, "@prefix", "@cuda")
_SYSTEMS = ("/usr/", "/opt/")
# uv unpacks what it builds into its cache.
_UNPACKED_BY_UV = re.compile(r"/(?:sdists|builds|git|built-wheels)-v\d+/")


def _cmake_source_folder(build_folder: str) -> str | None:
    try:
        text = os.fsdecode(Path(build_folder, "CMakeCache.txt").read_bytes())
    except OSError:
        return None
    found = re.search(r"^CMAKE_HOME_DIRECTORY:\w+=(.*)", text, re.MULTILINE)
    return found[1] if found else None


def _is_within(path: str, folders: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder}/") for folder in folders)


def _paths_in(command: CompileCommand) -> list[str]:
    words = words_of(flag for flag in command.meaning if flag.name != "-D")
    return [path for word in words for path in _PATH.findall(word)]


def _numbered(name: str, folders: Iterable[str]) -> dict[str, str]:
    return {f"{name}{number}": folder for number, folder in enumerate(dict.fromkeys(folders))}


def _installations(paths: Iterable[str], *signs: str) -> list[str]:
    """The folders whose `include` is among the paths, and that hold one of these files."""
    above = (os.path.dirname(path) for path in map(os.path.normpath, paths) if path.endswith("/include"))
    return [folder for folder in above if any(os.path.exists(os.path.join(folder, sign)) for sign in signs)]


def environments(command: CompileCommand) -> dict[str, str]:
    """Roots for the Python environments that it takes files from."""
    paths, folders = [*_paths_in(command), command.source, command.program], dict[str, str]()
    for name, pattern in _IN_AN_ENVIRONMENT.items():
        folders |= _numbered(name, (found[0] for path in paths if (found := pattern.match(path))))
    # setuptools and conda's activation each add the environment's own `include`.
    return folders | _numbered("@prefix", _installations(paths, "pyvenv.cfg", "conda-meta"))


def toolkit_folder(command: CompileCommand) -> dict[str, str]:
    """The root for a toolkit whose headers a host compile takes."""
    found = _installations(_paths_in(command), "include/cuda_runtime.h")
    return {"@cuda": found[0]} if found and found[0] not in ("/", "/usr") else {}


def tree_folders(cwds: Sequence[str]) -> dict[str, str]:
    """Roots for a build's tree. `cwds` are a command's own folder and then those of the processes above it."""
    projects = (cwd for cwd in cwds if any(os.path.exists(os.path.join(cwd, name)) for name in _PROJECT_FILES))
    build = next((cwd for cwd in cwds if _cmake_source_folder(cwd)), cwds[0])
    tree = next(projects, None) or _cmake_source_folder(build) or cwds[-1]
    return {"@tree": tree} if build == tree else {"@tree": tree, "@out": build}


def module_folders(command: CompileCommand, known: Iterable[str]) -> dict[str, str]:
    """The same for code that is compiled as it is loaded. Where its process was started says nothing of that."""
    known, folders = list(known), {"@out": command.cwd}
    if not _is_within(command.source_path, known) and (tree := os.path.dirname(command.source_path)) != command.cwd:
        folders["@tree"] = tree
    own = (path.rstrip("/") for path in _paths_in(command) if not path.startswith(_SYSTEMS) and os.path.isdir(path))
    return folders | _numbered("@include", (path for path in own if not _is_within(path, [*known, *folders.values()])))


def is_environment(root: str) -> bool:
    return root.startswith(_ENVIRONMENTS)


def is_temporary(folder: str, environ: Mapping[str, str]) -> bool:
    """Whether it lies among the temporary files, or an installer made it for itself."""
    temporary = os.path.realpath(environ.get("TMPDIR") or environ.get("TEMP") or environ.get("TMP") or "/tmp")
    return folder.startswith(f"{temporary}/") or bool(_UNPACKED_BY_UV.search(folder))
