"""A toolkit as other tools' builds expect it: one folder, laid out as by NVIDIA's installer, with CUDA's libraries.

It is made of links. Toolkits from PyPI and conda-forge lack the libraries, and PyPI's has no `libcudart.so`.
"""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import digest
from kernelkiln.base.tools import tool_output
from kernelkiln.toolkits.fetch import Fetcher
from kernelkiln.toolkits.libraries import driver_stub_source, nvml_stub_source, wheel_name
from kernelkiln.toolkits.toolkit import Toolkit

# Each library that builds expect, by the name of its wheel, with a header of it.
EXPECTED = {
    "cublas": "cublas_v2.h",
    "cusparse": "cusparse.h",
    "cusolver": "cusolverDn.h",
    "curand": "curand_kernel.h",
    "cufft": "cufft.h",
    "cuda-nvrtc": "nvrtc.h",
    "nvjitlink": "nvJitLink.h",
    "nvtx": "nvtx3/nvToolsExt.h",
    "cuda-profiler-api": "cuda_profiler_api.h",
    "nvml-dev": "nvml.h",
}
# The driver's libraries, by their names for the linker. A build links a stub of each, which is made from its header.
_STUBS = {"libcuda.so": ("cuda.h", driver_stub_source), "libnvidia-ml.so": ("nvml.h", nvml_stub_source)}
_TARGET = f"targets/{os.uname().machine.replace('aarch64', 'sbsa')}-linux"
_VERSIONED = re.compile(r"(lib\w+\.so)\.\d+")
# Python's own files, and the folder that our stubs are written into.
_NOT_LINKED = re.compile("__|stubs$")
Links = dict[str, str]
"""From a path in the folder to what it is a link to."""


def missing_libraries(toolkit: Toolkit) -> list[str]:
    folders = toolkit.include_dirs
    return [name for name, header in EXPECTED.items() if not any(Path(f, header).exists() for f in folders)]


def _is_whole(toolkit: Toolkit) -> bool:
    """A distribution spreads its toolkit over /usr, where compilers look anyway."""
    has_layout = all(Path(toolkit.root, name).exists() for name in ("include/cuda_runtime.h", "lib64/libcudart.so"))
    return toolkit.root == "/usr" or (has_layout and not missing_libraries(toolkit))


def _entries(folder: str | Path, under: str) -> Links:
    return {f"{under}/{path.name}": os.path.realpath(path) for path in Path(folder).glob("*")}


def _own_links(toolkit: Toolkit) -> Links:
    """conda's `include` and `lib` also hold the environment's other packages, so `targets` goes first."""
    root = Path(toolkit.root)
    top = root / _TARGET if (root / _TARGET / "include").is_dir() else root
    libraries = next((top / name for name in ("lib64", "lib") if (top / name).is_dir()), top)
    links = _entries(top / "include", f"{_TARGET}/include") | _entries(libraries, f"{_TARGET}/lib")
    links = {name: path for name, path in links.items() if name != f"{_TARGET}/lib/stubs"}
    programs = {
        name: path
        for name, path in _entries(toolkit.bin, "bin").items()
        if re.match(r"bin/(?:_*nv(?!im)|cu(?!rl|t$)|ptxas|fatbinary|bin2c|crt|compute-sanitizer|tileiras)", name)
    }
    nvvm = os.path.realpath(root / "nvvm")
    return (
        links
        | programs
        | _entries(libraries / "stubs", f"{_TARGET}/lib/stubs")
        | {"nvvm": nvvm, f"{_TARGET}/nvvm": nvvm}
    )


def _links_to_wheel(name: str, cuda_major: int, sites: Sequence[str]) -> Links:
    """Wheels share their folders, so only its own files are taken. Empty if it is not installed."""
    links = {}
    for wheel in list(metadata.distributions(name=wheel_name(name, cuda_major), path=list(sites)))[:1]:
        for file in wheel.files or ():
            if len(file.parts) > 3 and file.parts[2] in ("include", "lib") and not _NOT_LINKED.match(file.parts[3]):
                links[f"{_TARGET}/{file.parts[2]}/{file.parts[3]}"] = str(wheel.locate_file("/".join(file.parts[:4])))
    return links


def _library_links(toolkit: Toolkit, sites: Sequence[str], fetcher: Fetcher) -> Iterator[Links]:
    """Those that PyTorch has installed are the ones that it will load, so they go first."""
    cuda, missing = toolkit.version, missing_libraries(toolkit)
    sites = [*sites, *map(str, fetcher.fetched_libraries(cuda))]
    if lacking := [name for name in missing if not _links_to_wheel(name, cuda.major, sites)]:
        extras = ",".join(re.sub("^cuda-|-api$|-dev$", "", name) for name in lacking)
        try:
            sites.append(str(fetcher.cuda_library(cuda, extras)))
        except KilnError as error:
            fetcher.notify(f"going on without {', '.join(lacking)}: {error}")
    return (_links_to_wheel(name, cuda.major, sites) for name in missing)


def _write_stub(stub: Path, text: str, environ: Mapping[str, str]) -> None:
    """Without gcc, only builds that link this library will miss it."""
    stub.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(KilnError), tempfile.NamedTemporaryFile("w", suffix=".c") as source:
        source.write(text)
        source.flush()
        tool_output(["gcc", "-shared", "-fPIC", f"-Wl,-soname,{stub.name}.1", source.name, "-o", stub], environ)


def _lay_out(home: Path, links: Links, toolkit: Toolkit, environ: Mapping[str, str]) -> None:
    short = {
        "include": f"{_TARGET}/include",
        "lib64": f"{_TARGET}/lib",
        "lib": f"{_TARGET}/lib",
        f"{_TARGET}/bin": "../../bin",
    }
    for name, path in (links | short).items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        if name == "bin/nvcc":
            # CMake follows a link to nvcc, and takes the toolkit that it ends in.
            shutil.copy(path, home / name)
        else:
            (home / name).symlink_to(path)
    laid_out = replace(toolkit, include_dirs=(str(home / "include"),))
    for name, (header, source_of) in _STUBS.items():
        if (home / "include" / header).exists() and f"{_TARGET}/lib/stubs/{name}" not in links:
            _write_stub(home / _TARGET / "lib/stubs" / name, source_of(laid_out), environ)


def whole_toolkit(toolkit: Toolkit, sites: Sequence[str], fetcher: Fetcher) -> Path:
    """Its own folder, if nothing is missing there. `sites` are the folders of installed Python packages."""
    if _is_whole(toolkit):
        return Path(toolkit.root)
    links = _own_links(toolkit)
    for more in _library_links(toolkit, sites, fetcher):
        links = more | links
    for name, path in list(links.items()):
        if found := _VERSIONED.fullmatch(os.path.basename(name)):
            links.setdefault(f"{os.path.dirname(name)}/{found[1]}", path)
    contents = digest(toolkit.identity, sorted(links.items()), list(_STUBS))
    home = fetcher.folder / f"home-{toolkit.version.release}-{contents[:12]}"
    if not home.exists():
        fetcher.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=fetcher.folder) as partial:
            _lay_out(Path(partial, "home"), links, toolkit, fetcher.environ)
            # Another run may have been faster.
            with contextlib.suppress(OSError):
                Path(partial, "home").rename(home)
    return home


def variables_for(home: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """What leads PyTorch, CMake, Make and the loader to it."""
    variables = dict.fromkeys(("CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT"), str(home)) | {
        "CUDACXX": f"{home}/bin/nvcc"
    }
    if home != Path("/usr"):
        variables["PATH"] = os.pathsep.join([f"{home}/bin", environ.get("PATH", os.defpath)])
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [environ.get("LD_LIBRARY_PATH"), f"{home}/lib64"]))
    return variables
