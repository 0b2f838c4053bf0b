"""A run under `cuda=`: a toolkit that fits the command's PyTorch, and the environment that leads to it."""

import contextlib
import json
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kernelkiln.base.errors import KilnError, explain
from kernelkiln.base.tools import Notify, tool_output
from kernelkiln.model.arch import Target
from kernelkiln.run.linker import write_wrappers
from kernelkiln.settings import Settings
from kernelkiln.toolkits.choice import choose_toolkit, host_compiler, make_locator, requirements
from kernelkiln.toolkits.home import variables_for, whole_toolkit
from kernelkiln.toolkits.locate import VARIABLES, Found, Locator
from kernelkiln.toolkits.torch import cuda_of_torch_in

_OF_AN_ENVIRONMENT = re.compile(r"pip[\d.]*|pytest|pyproject-build")


class OwnToolkit(NamedTuple):
    """The toolkit that `cuda=` chose, and the variables that the command gets for it."""

    home: Path
    variables: Mapping[str, str]


def _python_of(command: Sequence[str], environ: Mapping[str, str]) -> str:
    """kernelkiln may be installed in an environment of its own."""
    search_path = environ.get("PATH")
    program = Path(shutil.which(command[0], path=search_path) or command[0])
    if program.name.startswith("python"):
        return str(program)
    folders = [str(program.parent)] if _OF_AN_ENVIRONMENT.fullmatch(program.name) else []
    folders += [f"{environ.get('VIRTUAL_ENV', '.venv')}/bin"] if program.name == "uv" else []
    return shutil.which("python3", path=os.pathsep.join([*folders, search_path or os.defpath])) or sys.executable


def package_folders(command: Sequence[str], environ: Mapping[str, str]) -> list[str]:
    """Where the command's Python finds its packages."""
    with contextlib.suppress(KilnError, ValueError):
        said = tool_output(
            [_python_of(command, environ), "-c", "import json, sys; print(json.dumps(sys.path))"], environ
        )
        return [folder for folder in json.loads(said.strip().rpartition("\n")[2]) if os.path.isdir(folder)]
    return []


def _builds_against_its_packages(command: Sequence[str]) -> bool:
    return any(word in ("--no-build-isolation", "--no-isolation") or word.endswith("setup.py") for word in command)


def _for_a_run(error: KilnError) -> KilnError:
    """Another tool's build takes its host compiler from the environment."""
    text = re.sub(r"add cxx=(\S+)", r"set CXX and NVCC_CCBIN to \1", str(error))
    return KilnError(text.replace("cxx=", "CXX and NVCC_CCBIN"))


def _find(
    settings: Settings, locator: Locator, gpus: Sequence[Target], torch_cuda: str | None, environ: Mapping[str, str]
) -> Found:
    host, flags = host_compiler(settings, environ, locator.probes)[0], environ.get("NVCC_APPEND_FLAGS", "").split()
    needs = replace(requirements(host, [Target(gpu.number) for gpu in gpus], flags, torch_cuda), driver=None)
    return choose_toolkit(settings, locator, needs, flags, host, environ)


def _with_linker(
    search_path: str, libraries: Path, settings: Settings, locator: Locator, environ: Mapping[str, str], say: Notify
) -> str:
    """PATH with the linker that adds a run path. clang and conda's gcc know their linker by its path, and miss it."""
    host = host_compiler(settings, environ, locator.probes)[0].path
    try:
        if not os.path.isabs(tool_output([host, "-print-prog-name=ld"], environ).strip()):
            return os.pathsep.join([str(write_wrappers(locator.fetcher.folder, libraries, environ)), search_path])
        why = f"{host} does not take its linker from PATH"
    except (KilnError, OSError) as error:
        why = explain(error).partition("\n")[0]
    say(f"programs will find CUDA's shared libraries later only if linked with -Wl,-rpath,{libraries}: {why}")
    return search_path


def own_toolkit(
    settings: Settings, command: Sequence[str], gpus: Sequence[Target], environ: Mapping[str, str], say: Notify
) -> OwnToolkit:
    locator, sites = make_locator(settings, environ, say), package_folders(command, environ)
    torch_cuda, wanted, origin = cuda_of_torch_in(sites), settings.cuda or "", settings.origin("cuda")

    def check_against_pytorch(release: str) -> None:
        if torch_cuda and torch_cuda.partition(".")[0] != release.partition(".")[0]:
            conflict = f"PyTorch was built for CUDA {torch_cuda}, and cannot build extensions with CUDA {release}"
            if _builds_against_its_packages(command):
                raise KilnError(f"cuda={wanted} (from {origin}): {conflict}; write cuda={torch_cuda}, or cuda=auto")
            say(conflict)

    is_version = wanted.replace(".", "").isdecimal()
    if is_version:
        check_against_pytorch(wanted)
    try:
        found = _find(settings, locator, gpus, torch_cuda, environ)
    except KilnError as error:
        raise _for_a_run(error) from None
    if not is_version:
        check_against_pytorch(str(found.toolkit.version.release))
    home = whole_toolkit(found.toolkit, sites, locator.fetcher)
    variables = variables_for(home, environ)
    if "PATH" in variables:
        variables["PATH"] = _with_linker(variables["PATH"], home / "lib64", settings, locator, environ, say)
    say(
        f"CUDA {found.toolkit.nvcc_version} in {home}" + (f", for a PyTorch of CUDA {torch_cuda}" if torch_cuda else "")
    )
    for name in VARIABLES:
        if name in environ and not os.path.realpath(environ[name]).startswith((str(home), found.toolkit.root)):
            say(f"{name}={environ[name]} is not used: cuda= sets it")
    return OwnToolkit(home, variables)
