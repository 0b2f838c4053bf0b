"""Setting up the tools of an audit, and running it on a path."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.tools import Notify
from kernelkiln.frontends.manifest.models import Release
from kernelkiln.release import contents
from kernelkiln.release.audit import Audit, audit
from kernelkiln.settings import Settings
from kernelkiln.toolkits.binary import Cuobjdump
from kernelkiln.toolkits.choice import make_locator
from kernelkiln.toolkits.patchelf import Patchelf
from kernelkiln.toolkits.toolkit import Toolkit


@dataclass(frozen=True)
class Inspector:
    """Finds the tools that read binaries, when they are first needed."""

    settings: Settings
    environ: Mapping[str, str]
    notify: Notify

    @cached_property
    def _toolkits(self) -> list[Toolkit]:
        """Newest first: a cuobjdump reads the objects of older toolkits, and not those of newer ones."""
        found = make_locator(self.settings, self.environ, self.notify).installed()
        return sorted((entry.toolkit for entry in found), key=lambda toolkit: toolkit.version.parts, reverse=True)

    @cached_property
    def tool(self) -> Cuobjdump:
        fetcher = make_locator(self.settings, self.environ, self.notify).fetcher
        return Cuobjdump([toolkit.bin for toolkit in self._toolkits[:1]], self.environ, fetcher)

    def patchelf(self) -> Patchelf:
        return Patchelf(make_locator(self.settings, self.environ, self.notify).fetcher.patchelf(), self.environ)

    def audit(self, path: Path, rules: Release) -> Audit:
        if not path.exists():
            raise KilnError(f"{path} does not exist; run scons first, or name a wheel or a build folder")
        folders = [
            folder + sub for toolkit in self._toolkits for folder in toolkit.library_dirs for sub in ("", "/stubs")
        ]
        with tempfile.TemporaryDirectory() as folder:
            found = contents.of_build(path) if path.is_dir() else contents.of_wheel(path, Path(folder))
            return audit(found, self.tool, rules, folders)
