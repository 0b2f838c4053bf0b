"""Where things lie in a build folder."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernelkiln.base.files import digest
from kernelkiln.manifest.variables import Settings
from kernelkiln.plan.model import Unit

RECORD = "record.json"


def _short(arch: str) -> str:
    return arch if len(arch) <= 100 else f"{arch[:80]}-{digest(arch)[:8]}"


def demand_folder(settings: Settings) -> Path:
    """Where instances that are compiled on demand get their build folders."""
    return (settings.cache if settings.cache and not settings.cache_readonly else settings.tools) / "demand"


@dataclass(frozen=True)
class Layout:
    build: Path
    library: str

    @cached_property
    def internal(self) -> Path:
        return self.build / "kiln"

    @property
    def lib(self) -> Path:
        return self.build / "lib"

    @property
    def include(self) -> Path:
        return self.build / "include"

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
    def scratch(self) -> Path:
        return self.internal / "tmp"

    @property
    def sources(self) -> Path:
        return self.internal / "src"

    @property
    def state(self) -> Path:
        return self.internal / "state"

    @property
    def journal(self) -> Path:
        return self.state / "journal.json"

    @property
    def dispatcher(self) -> Path:
        return self.lib / f"lib{self.library}.so"

    def arch_library(self, arch: str) -> Path:
        return self.lib / f"lib{self.library}_{arch}.so"

    def objects(self, arch: str) -> Path:
        return self.build / "obj" / _short(arch)

    def receipt(self, unit: Unit) -> Path:
        return self.objects(unit.recipe.arch) / f"{unit.label}.json"

    def unit_source(self, unit: Unit) -> Path:
        return self.sources / _short(unit.recipe.arch) / f"{unit.label}.cu"

    def failure_log(self, unit: Unit) -> Path:
        return self.internal / "logs" / _short(unit.recipe.arch) / f"{unit.label}.log"

    def products(self) -> list[Path]:
        """What a clean removes. The build folder itself may hold the user's own files."""
        name = self.library
        patterns = [f"lib/lib{name}{middle}.{end}" for middle in ("", "_sm_*", "_compute_*") for end in ("so", "a")]
        patterns += [f"include/{name}.h", f"include/{name}_instances.h", f"lib/cmake/{name}", f"python/{name}"]
        patterns += ["obj/sm_*", "obj/compute_*", "obj/host", "kiln", "python/**/*.so", "lib/libcudart_static.a"]
        return sorted({path for pattern in patterns for path in self.build.glob(pattern)})
