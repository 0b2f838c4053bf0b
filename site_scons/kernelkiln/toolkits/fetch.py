"""Fetching toolkits, CUTLASS, a compiler and binary tools into the user's cache."""

import contextlib
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import digest, write_atomic
from kernelkiln.base.quantities import show_seconds
from kernelkiln.base.tools import Notify, run_tool
from kernelkiln.model.version import PATTERN, Version
from kernelkiln.toolkits import catalog

COMPLETE = ".complete"
HEARTBEAT_SECONDS = 10
GIT_PREFIX = "git+"
CUTLASS_UPSTREAM = "https://github.com/NVIDIA/cutlass.git"
LAST_CUTLASS_ON_PYPI = "4.2"
CUTLASS_CHOICES = (
    f"set `cutlass` to what can be had: a release up to {LAST_CUTLASS_ON_PYPI} that is on PyPI, such as 3.8 or 4.2; "
    f"a later one that conda-forge has or upstream has tagged, such as 4.3.5; {GIT_PREFIX}URL@COMMIT; or a folder"
)
_BINARY_TOOLS_VERSION = "13.4.92"
_PATCHELF = "patchelf=0.17"
# The newest that every CUDA 12 accepts.
_PORTABLE_GCC = "12.4"
_CONDA_PACKAGES = ("cuda-cudart-dev", "cuda-cudart-static", "cuda-cccl", "cuda-driver-dev")


@dataclass(frozen=True)
class Fetcher:
    """Each thing is fetched once, under a lock, and counts only when it is complete."""

    folder: Path
    offline: bool
    environ: Mapping[str, str]
    notify: Notify

    def fetched_toolkits(self) -> list[Path]:
        homes = [marker.parent for marker in sorted(self.folder.glob(f"cuda-*/{COMPLETE}"), reverse=True)]
        return [nvcc for home in homes if (nvcc := _nvcc_in(home))]

    def toolkit(self, version: Version) -> Path:
        """The path of its nvcc."""
        if version < "12":
            raise KilnError(f"CUDA {version} cannot be fetched, only 12.0 and newer; install it and set cuda=FOLDER")
        release = version.release if len(version.parts) > 1 else {12: "12.9"}.get(version.major, f"{version}.0")

        def install(home: Path) -> None:
            if version >= "13":
                self._pip(home, f"cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={_exact(release)}")
            else:
                # The 12.x wheels on PyPI have no nvcc.
                self._conda(home, f"cuda-version={release}", f"cuda-nvcc-impl=={_exact(release)}", *_CONDA_PACKAGES)

        advice = "set cuda= to an installed toolkit's folder"
        home = self._once(f"cuda-{release}", f"CUDA {release}", advice, install)
        nvcc = _nvcc_in(home)
        if nvcc is None:
            raise KilnError(f"the fetched CUDA {release} has no nvcc; delete {home} and run again")
        return nvcc

    def fetched_libraries(self, cuda: Version) -> list[Path]:
        return [marker.parent for marker in sorted(self.folder.glob(f"library-{cuda.release}-*/{COMPLETE}"))]

    def cuda_library(self, cuda: Version, extra: str) -> Path:
        """The folder of the wheels that this extra of `cuda-toolkit` names, or several with commas between."""
        version = _exact(cuda.release) if cuda >= "13" else f"{cuda.release}.*"
        requirement = f"cuda-toolkit[{extra}]=={version}"
        name, advice = f"library-{cuda.release}-{extra.replace(',', '-')}", f"pip install '{requirement}'"
        return self._once(name, f"{extra} for CUDA {cuda.release}", advice, lambda home: self._pip(home, requirement))

    def packages_behind(self, path: str | Path) -> list[str]:
        """The exact versions that were fetched for a file or folder. None, if it was not fetched."""
        homes = (folder for folder in Path(path).parents if folder.parent == self.folder)
        return [name for home in homes if (home / COMPLETE).exists() for name in (home / COMPLETE).read_text().split()]

    def cutlass_root(self, wanted: str) -> Path:
        """Where this version or commit lies once it is fetched."""
        return self.folder / _cutlass_folder(wanted) / ("cutlass_library/source" if _is_on_pypi(wanted) else "source")

    def has_cutlass(self, wanted: str) -> bool:
        return (self.folder / _cutlass_folder(wanted) / COMPLETE).exists()

    def cutlass(self, wanted: str) -> None:
        root = self.cutlass_root(wanted)

        def install(home: Path) -> None:
            if _is_on_pypi(wanted):
                self._pip(home, "--no-deps", f"nvidia-cutlass=={'.'.join([*wanted.split('.'), '0'][:3])}.*")
            elif not PATTERN.fullmatch(wanted):
                self._git(root, *_git_source(wanted))
            else:
                exact = wanted if wanted.count(".") > 1 else f"{wanted}.0"
                try:
                    self._conda(root, "--only=cutlass", f"cutlass=={exact}")
                except KilnError:
                    shutil.rmtree(root, ignore_errors=True)
                    self._git(root, CUTLASS_UPSTREAM, f"v{exact}")
            if not (root / "include/cutlass/cutlass.h").exists():
                raise KilnError("  it has no include/cutlass/cutlass.h")

        self._once(_cutlass_folder(wanted), f"CUTLASS {wanted}", CUTLASS_CHOICES, install)

    def _git(self, folder: Path, url: str, commit: str) -> None:
        """Only a tag or a whole hash can be fetched alone."""
        environ, git = {**self.environ, "GIT_TERMINAL_PROMPT": "0"}, ["git", "-C", str(folder)]
        folder.mkdir(parents=True)
        _run([*git, "init", "--quiet"], environ)
        if run_tool([*git, "fetch", "--quiet", "--depth=1", "--", url, commit], environ).returncode:
            _run([*git, "fetch", "--quiet", "--tags", "--", url, "+refs/heads/*:refs/remotes/origin/*"], environ)
        else:
            commit = "FETCH_HEAD"
        _run([*git, "checkout", "--quiet", "--detach", commit], environ)

    def binary_tools(self) -> Path:
        """A folder with cuobjdump and nvdisasm."""
        home = self._once_without_waiting(
            "binary-tools",
            "cuobjdump and nvdisasm",
            "put both on PATH",
            lambda home: self._pip(
                home,
                "--no-deps",
                *(f"nvidia-cuda-{name}=={_BINARY_TOOLS_VERSION}" for name in ("cuobjdump", "nvdisasm")),
            ),
        )
        return home / "nvidia" / "cu13" / "bin"

    def patchelf(self) -> str:
        """The one on PATH, or else conda-forge's."""
        if installed := shutil.which("patchelf", path=self.environ.get("PATH")):
            return installed
        home = self._once("patchelf", "patchelf", "install it", lambda home: self._conda(home, _PATCHELF))
        return str(home / "bin/patchelf")

    def compiler_for_glibc(self, glibc: str) -> Path:
        """conda-forge's g++, with the headers and libraries of this glibc."""
        machine = os.uname().machine
        platform = "linux-64" if machine == "x86_64" else f"linux-{machine}"
        specs = f"gxx_impl_{platform}={_PORTABLE_GCC}", f"sysroot_{platform}={glibc}"

        def install(home: Path) -> None:
            self._conda(home, *specs)
            # It would name its own folder in every link, and a library's bytes would depend on that name's length.
            for path in home.glob("lib/gcc/*/*/specs"):
                write_atomic(path, re.sub(r"%\{!static:-rpath [^}]*\}", "", path.read_text()))

        title, advice = f"g++ {_PORTABLE_GCC} for glibc {glibc}", "name such a compiler with cxx="
        home = self._once(f"gcc-{_PORTABLE_GCC}-glibc-{glibc}", title, advice, install)
        return home / f"bin/{machine}-conda-linux-gnu-g++"

    def _once_without_waiting(self, name: str, title: str, advice: str, install: Callable[[Path], None]) -> Path:
        """For what may be moved, and is fetched in the middle of a build: another build's fetch may be stopped."""
        home = self.folder / name
        if (home / COMPLETE).exists() or self.offline:
            return self._once(name, title, advice, install)
        own = f"{name}-{os.urandom(4).hex()}"
        try:
            fetched = self._once(own, title, advice, install)
            if not (home / COMPLETE).exists():
                shutil.rmtree(home, ignore_errors=True)
                with contextlib.suppress(OSError):
                    fetched.rename(home)
        finally:
            shutil.rmtree(self.folder / own, ignore_errors=True)
            (self.folder / f"{own}.lock").unlink(missing_ok=True)
        return home

    def _once(self, name: str, title: str, advice: str, install: Callable[[Path], None]) -> Path:
        home = self.folder / name
        if (home / COMPLETE).exists():
            return home
        if self.offline:
            raise KilnError(f"{title} is not on this machine, and offline=1 forbids fetching; drop it, or {advice}")
        from concurrent.futures import ThreadPoolExecutor, wait

        from filelock import FileLock

        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / f"{name}.lock"), ThreadPoolExecutor(1) as threads:
            if not (home / COMPLETE).exists():
                shutil.rmtree(home, ignore_errors=True)
                self.notify(f"fetching {title} into {home}")
                began, work = time.monotonic(), threads.submit(install, home)
                while wait([work], HEARTBEAT_SECONDS).not_done:
                    self.notify(f"still fetching {title}: {show_seconds(time.monotonic() - began)}")
                try:
                    work.result()
                except KilnError as error:
                    message = f"could not fetch {title}. Check the version and the network, or {advice}.\n{error}"
                    raise KilnError(message) from None
                (home / COMPLETE).write_text("".join(f"{name}\n" for name in _packages_in(home)))
                self.notify(f"fetched {title} in {show_seconds(time.monotonic() - began)}")
        return home

    def _pip(self, home: Path, *requirements: str) -> None:
        options = ["--quiet", "--disable-pip-version-check", "--no-compile", "--only-binary=:all:", "--target"]
        _run([sys.executable, "-m", "pip", "install", *options, str(home), *requirements], self.environ)

    def _conda(self, home: Path, *specs: str) -> None:
        rattler = self._once(
            f"rattler-{sys.implementation.cache_tag}",
            "the conda package installer",
            "install what is missing yourself",
            lambda folder: self._pip(folder, "py-rattler>=0.20,<1"),
        )
        script = Path(__file__).with_name("conda_install.py")
        _run([sys.executable, "-I", str(script), str(rattler), str(home), *specs], self.environ)


def _exact(release: str) -> str:
    """A release that is newer than the catalog is taken at its latest."""
    return catalog.EXACT_VERSIONS.get(release, f"{release}.*")


def _packages_in(home: Path) -> list[str]:
    wheels = (path.stem.replace("-", "==") for path in home.glob("*.dist-info"))
    conda = (path.stem.rpartition("-")[0] for path in home.glob("**/conda-meta/*.json"))
    commits = (f"cutlass@{path.read_text().strip()}" for path in home.glob("source/.git/HEAD"))
    return sorted([*wheels, *("==".join(name.rsplit("-", 1)) for name in conda), *commits])


def _git_source(wanted: str) -> tuple[str, str]:
    url, _, commit = wanted.removeprefix(GIT_PREFIX).rpartition("@")
    if not url or url.startswith("-") or not re.fullmatch(r"[0-9a-f]{7,40}|v\d[\w.]*", commit):
        raise KilnError(f"cutlass = '{wanted}' names no commit or release tag; {CUTLASS_CHOICES}")
    return url, commit


def _cutlass_folder(wanted: str) -> str:
    return f"cutlass-{wanted}" if PATTERN.fullmatch(wanted) else f"cutlass-git-{digest(_git_source(wanted))[:16]}"


def _is_on_pypi(wanted: str) -> bool:
    return bool(PATTERN.fullmatch(wanted)) and Version(wanted) <= LAST_CUTLASS_ON_PYPI


def _run(command: list[str], environ: Mapping[str, str]) -> None:
    result = run_tool(command, environ)
    if result.returncode:
        raise KilnError("\n".join(f"  {line[:300]}" for line in result.stdout.strip().splitlines()[-3:]))


def _nvcc_in(home: Path) -> Path | None:
    return next((path for path in (*home.glob("nvidia/cu*/bin/nvcc"), home / "bin/nvcc") if os.path.isfile(path)), None)
