"""What every command is given."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from kernelkiln.base.errors import KilnError
from kernelkiln.report.console import Console
from kernelkiln.settings import Settings, read_settings

# `run` and `launch` read no manifest, and start much sooner without the code for those.
if TYPE_CHECKING:
    from kernelkiln.frontends.manifest.models import ProjectTable
    from kernelkiln.frontends.manifest.project import Project


@dataclass(frozen=True)
class Call:
    """Results go to standard output, and remarks on the way to standard error."""

    operands: Sequence[str]
    variables: Mapping[str, str]
    environ: Mapping[str, str]
    cwd: Path
    console: Console
    as_json: bool = False
    as_markdown: bool = False

    @cached_property
    def root(self) -> Path | None:
        from kernelkiln.frontends.manifest.project import find_root

        return find_root(self.cwd)

    @cached_property
    def project(self) -> Project:
        from kernelkiln.frontends.manifest.project import load_project

        if self.root is None:
            raise KilnError(
                f"{self.cwd} is in no project: no pyproject.toml has [tool.kernelkiln]; run `kernelkiln init`"
            )
        return load_project(self.root)

    @cached_property
    def table(self) -> ProjectTable:
        """Outside a project, the defaults."""
        from kernelkiln.frontends.manifest.models import ProjectTable
        from kernelkiln.frontends.manifest.project import load_table

        return load_table(self.root).table if self.root else ProjectTable()

    @cached_property
    def settings(self) -> Settings:
        """In a project, those of `scons`. Elsewhere, those that the files give `kernelkiln run`."""
        from kernelkiln.run.variables import files_for_runs

        files = () if self.root else files_for_runs(self.environ, self.cwd, self.console.say)
        return read_settings(self.variables, self.environ, self.table, self.root or self.cwd, files=files)

    def show(self, data: object, text: str) -> None:
        self.console.data(json.dumps(data, indent=1) if self.as_json else text)
