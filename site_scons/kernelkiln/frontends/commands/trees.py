"""The folders of a build that differ from one copy of it to the next, such as pip's temporary ones."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

_PROJECT_FILES = ("pyproject.toml", "setup.py")
# The environments that pip, uv and `build` make for one build.
_ISOLATED_ENVIRONMENT = re.compile(
    r"(?:^|(?<=-[IL])|(?<==))/\S*?/(?:pip-build-env-\w+|builds-v\d+/\.tmp\w+|build-env-\w+)"
)
# uv unpacks what it builds into its cache.
_UNPACKED_BY_UV = re.compile(r"/(?:sdists|builds|git|built-wheels)-v\d+/")


def _cmake_source_folder(build_folder: str) -> str | None:
    try:
        text = os.fsdecode(Path(build_folder, "CMakeCache.txt").read_bytes())
    except OSError:
        return None
    found = re.search(r"^CMAKE_HOME_DIRECTORY:\w+=(.*)", text, re.MULTILINE)
    return found[1] if found else None


def movable_folders(cwds: Sequence[str], words: Sequence[str]) -> dict[str, str]:
    """Placeholders for a command. `cwds` are its own folder and then those of the processes above it.

    A wrong guess costs only cache hits, since every file is compared by its contents under these names.
    """
    projects = (cwd for cwd in cwds if any(os.path.exists(os.path.join(cwd, name)) for name in _PROJECT_FILES))
    build = next((cwd for cwd in cwds if _cmake_source_folder(cwd)), cwds[0])
    tree = next(projects, None) or _cmake_source_folder(build) or cwds[-1]
    folders = {"@tree": tree} if build == tree else {"@tree": tree, "@out": build}
    environments = dict.fromkeys(found[0] for word in words if (found := _ISOLATED_ENVIRONMENT.search(word)))
    folders |= {f"@environment{number}": folder for number, folder in enumerate(environments)}
    return {name: folder for name, folder in folders.items() if folder != "/"}


def temporary_ones(folders: Mapping[str, str], environ: Mapping[str, str]) -> list[str]:
    """The placeholders of those folders that lie among the temporary files, or that an installer made for itself."""
    temporary = os.path.realpath(environ.get("TMPDIR") or environ.get("TEMP") or environ.get("TMP") or "/tmp")
    return [
        name
        for name, folder in folders.items()
        if name.startswith("@environment") or folder.startswith(f"{temporary}/") or _UNPACKED_BY_UV.search(folder)
    ]
