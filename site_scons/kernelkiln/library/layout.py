"""Where a library's products lie in a build folder."""

from dataclasses import dataclass
from pathlib import Path

from kernelkiln.settings import Settings

RECORD = "record.json"
STATIC_RUNTIME = "libcudart_static.a"


def demand_folder(settings: Settings) -> Path:
    """Where instances that are compiled on demand get their build folders."""
    return (settings.cache if settings.cache and not settings.cache_readonly else settings.tools) / "demand"


@dataclass(frozen=True)
class Layout:
    """Where a library's products lie in its build folder."""

    build: Path
    library: str

    @property
    def lib(self) -> Path:
        return self.build / "lib"

    @property
    def include(self) -> Path:
        return self.build / "include"

    @property
    def headers(self) -> tuple[Path, Path]:
        return self.include / f"{self.library}.h", self.include / f"{self.library}_instances.h"

    @property
    def cmake_config(self) -> Path:
        return self.lib / "cmake" / self.library / f"{self.library}Config.cmake"

    @property
    def python(self) -> Path:
        return self.build / "python"

    @property
    def package(self) -> Path:
        """The generated part of the Python package. The rest of that package may be the user's."""
        return self.python / self.library / "kernels"

    @property
    def record(self) -> Path:
        return self.package / RECORD

    @property
    def dispatcher(self) -> Path:
        return self.lib / f"lib{self.library}.so"

    def arch_library(self, arch: str) -> Path:
        return self.lib / f"lib{self.library}_{arch}.so"
