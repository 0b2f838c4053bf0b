"""The way by which compilers reach a run: a preloaded library, and a socket that only the user can open.

Nothing is set in the build's own files, so it works for a folder that was configured earlier and leaves no trace.
"""

import os
import re
import shutil
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from kernelkiln.compilers.arguments import LAUNCHERS
from kernelkiln.native import built

SOCKET_VARIABLE = "KERNELKILN_RUN_SOCKET"
# PyTorch puts ccache or sccache before the compilers, if one is installed, unless this is set.
TARGET_VARIABLE = "KERNELKILN_MAKE_TARGET"
NO_LAUNCHER_VARIABLE = "TORCH_NO_COMPILER_WRAPPER"
SOCKET_NAME = "socket"
# Compilers that do not fit wait in connect().
BACKLOG = 4096
_OUR_LIBRARY = re.compile(r"/kernelkiln-(?:intercept|kills|observe)[\w-]*\.so$")


class Programs(NamedTuple):
    """Where a run's own are. Each source in native/ says what it does."""

    intercept: Path
    kills: Path
    observe: Path
    front: Path


def find_programs(tools: Path, environ: Mapping[str, str]) -> Programs:
    return Programs(*(built(name, tools, environ) for name in Programs._fields))


def listen(private: Path, cores: int, kills_library: Path) -> socket.socket:
    """The socket, and beside it the file that native/alone.h reads once nobody listens."""
    (private / f"{SOCKET_NAME}.cores").write_bytes(os.fsencode(f"{cores} {kills_library}"))
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(private / SOCKET_NAME))
    (private / SOCKET_NAME).chmod(0o600)
    listener.listen(BACKLOG)
    listener.setblocking(False)
    return listener


def unsaid_file(private: Path) -> Path:
    """While it is there, the first compiler that finds the service gone says so."""
    return private / f"{SOCKET_NAME}.unsaid"


def is_served(environ: Mapping[str, str]) -> bool:
    return os.path.exists(environ.get(SOCKET_VARIABLE, ""))


def without_interception(environ: Mapping[str, str]) -> dict[str, str]:
    libraries = [
        name for name in re.split("[ :]", environ.get("LD_PRELOAD", "")) if name and not _OUR_LIBRARY.search(name)
    ]
    rest = {
        name: text for name, text in environ.items() if name not in (SOCKET_VARIABLE, TARGET_VARIABLE, "LD_PRELOAD")
    }
    return rest | {"LD_PRELOAD": ":".join(libraries)} if libraries else rest


def intercepting(environ: Mapping[str, str], library: Path, private: Path) -> dict[str, str]:
    """The variables that send compilers to the run whose socket is in `private`. The user's libraries come first."""
    libraries = ":".join(filter(None, [without_interception(environ).get("LD_PRELOAD"), str(library)]))
    return {"LD_PRELOAD": libraries, SOCKET_VARIABLE: str(private / SOCKET_NAME)}


def without_pytorchs_launcher(environ: Mapping[str, str]) -> dict[str, str]:
    """Behind a launcher, files are preprocessed twice, or compiled in its server where they cannot share work."""
    is_installed = any(shutil.which(name, path=environ.get("PATH")) for name in LAUNCHERS)
    return {NO_LAUNCHER_VARIABLE: "1"} if is_installed and NO_LAUNCHER_VARIABLE not in environ else {}
