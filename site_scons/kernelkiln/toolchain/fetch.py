"""Fetching toolkits, CUTLASS and binary tools into the user's cache."""

import os
import shutil
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.quantities import show_seconds
from kernelkiln.base.tools import Notify, run_tool
from kernelkiln.toolchain.version import Version

COMPLETE = ".complete"
HEARTBEAT_SECONDS = 10
_CONDA_PACKAGES = ("cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cudart-static", "cuda-cccl", "cuda-driver-dev")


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
                self._pip(home, f"cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={release}.*")
            else:
                # The 12.x wheels on PyPI have no nvcc.
                self._conda(home, f"cuda-version={release}", *_CONDA_PACKAGES)

        advice = "set cuda= to an installed toolkit's folder"
        home = self._once(f"cuda-{release}", f"CUDA {release}", advice, install)
        nvcc = _nvcc_in(home)
        if nvcc is None:
            raise KilnError(f"the fetched CUDA {release} has no nvcc; delete {home} and run again")
        return nvcc

    def cutlass_root(self, version: str) -> Path:
        """Where this version lies once it is fetched."""
        return self.folder / f"cutlass-{version}" / "cutlass_library" / "source"

    def has_cutlass(self, version: str) -> bool:
        return (self.folder / f"cutlass-{version}" / COMPLETE).exists()

    def cutlass(self, version: str) -> None:
        self._once(
            f"cutlass-{version}",
            f"CUTLASS {version}",
            "set CUTLASS_DIR to a copy",
            lambda home: self._pip(home, "--no-deps", f"nvidia-cutlass=={version}.*"),
        )

    def binary_tools(self) -> Path:
        """A folder with cuobjdump and nvdisasm."""
        home = self._once(
            "binary-tools",
            "cuobjdump and nvdisasm",
            "put both on PATH",
            lambda home: self._pip(home, "--no-deps", "nvidia-cuda-cuobjdump==13.*", "nvidia-cuda-nvdisasm==13.*"),
        )
        return home / "nvidia" / "cu13" / "bin"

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
                (home / COMPLETE).touch()
                self.notify(f"fetched {title} in {show_seconds(time.monotonic() - began)}")
        return home

    def _pip(self, home: Path, *requirements: str) -> None:
        options = ["--quiet", "--disable-pip-version-check", "--no-compile", "--only-binary=:all:", "--target"]
        _run([sys.executable, "-m", "pip", "install", *options, str(home), *requirements], self.environ)

    def _conda(self, home: Path, *specs: str) -> None:
        rattler = self._once(
            f"rattler-{sys.implementation.cache_tag}",
            "the conda package installer",
            "use CUDA 13",
            lambda folder: self._pip(folder, "py-rattler>=0.20,<1"),
        )
        script = Path(__file__).with_name("conda_install.py")
        _run([sys.executable, "-I", str(script), str(rattler), str(home), *specs], self.environ)


def _run(command: list[str], environ: Mapping[str, str]) -> None:
    result = run_tool(command, environ)
    if result.returncode:
        raise KilnError("\n".join(f"  {line[:300]}" for line in result.stdout.strip().splitlines()[-3:]))


def _nvcc_in(home: Path) -> Path | None:
    return next((path for path in (*home.glob("nvidia/cu*/bin/nvcc"), home / "bin/nvcc") if os.path.isfile(path)), None)
