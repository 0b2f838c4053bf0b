"""CUDA's libraries, such as cuBLAS: in the toolkit, in installed `nvidia-*` wheels, or fetched as such wheels."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.toolkits.fetch import Fetcher
from kernelkiln.toolkits.toolkit import Toolkit

# From a library's name to its wheel's, less `nvidia-`.
WHEELS = {
    **dict.fromkeys(("cublas", "cublasLt"), "cublas"),
    **dict.fromkeys(("cufft", "cufftw"), "cufft"),
    **{name: name for name in ("curand", "cusolver", "cusparse", "cufile", "nvjpeg", "nccl", "cudnn")},
    "nvrtc": "cuda-nvrtc",
    "nvJitLink": "nvjitlink",
    "cudart": "cuda-runtime",
}
# These are no part of a toolkit, and their wheels always name its major version.
_SEPARATE = ("nccl", "cudnn")
# The major version of each wheel of CUDA 13. A soname does not tell it: libcufile.so.0 is in nvidia-cufile 1.
_MAJORS_IN_CUDA_13 = {
    **dict.fromkeys(("cublas", "nvjpeg", "cuda-nvrtc", "nvjitlink", "cuda-runtime"), 13),
    **dict.fromkeys(("cufft", "cusolver", "cusparse"), 12),
    "curand": 10,
    "cufile": 1,
}
_SONAME = re.compile(r"lib(\w+)\.so\.(\d+)")


@dataclass(frozen=True)
class CudaLibrary:
    """A library's file, and its headers' folder unless that is the toolkit's."""

    path: Path
    include: Path | None = None


def _wheel_folder(name: str, cuda_major: int) -> str:
    """Where its wheel puts `lib` and `include`, from site-packages."""
    own = WHEELS[name].replace("-", "_")
    return f"nvidia/{own}" if cuda_major < 13 or name in _SEPARATE else f"nvidia/cu{cuda_major}"


def wheel_name(wheel: str, cuda_major: int) -> str:
    """From its name less `nvidia-`."""
    return f"nvidia-{wheel}" + (f"-cu{cuda_major}" if cuda_major < 13 or wheel in _SEPARATE else "")


def requirement(soname: str, cuda_major: int) -> str | None:
    """What a wheel must require to have this library. None if no wheel has it."""
    match = _SONAME.fullmatch(soname)
    if not match or match[1] not in WHEELS:
        return None
    wheel = WHEELS[match[1]]
    name = wheel_name(wheel, cuda_major)
    if wheel in _SEPARATE:
        # Their sonames do follow their versions, and one CUDA has had several: cuDNN 8 and 9.
        return f"{name}=={match[2]}.*"
    if cuda_major < 12 and wheel == "cufile":
        return None
    return f"{name}=={_MAJORS_IN_CUDA_13[wheel]}.*" if cuda_major == 13 else name


def is_installed_with_torch(soname: str) -> bool:
    """Whether a CUDA build of PyTorch brings this library along, and loads it."""
    match = _SONAME.fullmatch(soname)
    return match is not None and match[1] in WHEELS and match[1] not in ("nvjpeg", "cufftw")


def site_folder(name: str, cuda_major: int) -> str:
    return f"{_wheel_folder(name, cuda_major)}/lib"


def _in_wheels(name: str, cuda_major: int, sites: Iterable[str | Path]) -> CudaLibrary | None:
    for site in sites:
        home = Path(site, _wheel_folder(name, cuda_major))
        is_of_this_cuda = any(Path(site).glob(wheel_name(WHEELS[name], cuda_major).replace("-", "_") + "-*.dist-info"))
        if is_of_this_cuda and (files := sorted(home.glob(f"lib/lib{name}.so.*"), key=lambda path: len(path.name))):
            return CudaLibrary(files[0], home / "include")
    return None


def _sites() -> list[str]:
    return [folder for folder in sys.path if os.path.isdir(os.path.join(folder, "nvidia"))]


def find_library(name: str, toolkit: Toolkit, fetcher: Fetcher | None) -> CudaLibrary | None:
    """With a `fetcher`, what is nowhere is fetched."""
    for folder in toolkit.library_dirs:
        if files := sorted(Path(folder).glob(f"lib{name}.so*"), key=lambda path: len(path.name)):
            return CudaLibrary(files[0])
    cuda = toolkit.version
    found = _in_wheels(name, cuda.major, [*_sites(), *fetcher.fetched_libraries(cuda)] if fetcher else _sites())
    if found or fetcher is None or name in _SEPARATE:
        return found
    home = fetcher.cuda_library(cuda, WHEELS[name].removeprefix("cuda-").replace("runtime", "cudart"))
    if (found := _in_wheels(name, cuda.major, [home])) is None:
        raise KilnError(f"what was fetched into {home} has no lib{name}; delete it and run again")
    return found


def header_folders(toolkit: Toolkit, names: Sequence[str]) -> list[Path]:
    """The installed wheels' headers of these libraries, where the toolkit has none."""
    found = (find_library(name, toolkit, None) for name in names)
    return list(dict.fromkeys(library.include for library in found if library and library.include))


def driver_stub_source(toolkit: Toolkit) -> str:
    """A stand-in for libcuda.so.1 to link against, with every function that the toolkit's headers name."""
    headers = (path for folder in toolkit.include_dirs for path in Path(folder).glob("cuda*.h"))
    own = (path for path in headers if re.fullmatch(r"cuda(?:Profiler|E?GL|VDPAU)?\.h", path.name))
    names = sorted({name for path in own for name in re.findall(rb"\bcu[A-Z]\w+", path.read_bytes())})
    return "".join(
        f"void {name.decode()}{end}(void) {{}}\n"
        for name in names
        for end in ("", "_ptds", "_ptsz")
        if not end or name + end.encode() not in names
    )


def nvml_stub_source(toolkit: Toolkit) -> str:
    """The same for libnvidia-ml.so.1, which also comes with the driver."""
    headers = (path for folder in toolkit.include_dirs for path in Path(folder).glob("nvml.h"))
    names = {name for path in headers for name in re.findall(rb"\b(nvml[A-Z]\w+)\s*\(", path.read_bytes())}
    return "".join(f"void {name.decode()}(void) {{}}\n" for name in sorted(names))
