"""What every command is given."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.frontends.manifest import models
from kernelkiln.frontends.manifest.project import Project, find_root, load_project, load_table
from kernelkiln.report.console import Console
from kernelkiln.settings import Settings, read_settings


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
        return find_root(self.cwd)

    @cached_property
    def project(self) -> Project:
        if self.root is None:
            raise KilnError(
                f"{self.cwd} is in no project: no pyproject.toml has [tool.kernelkiln]; run `kernelkiln init`"
            )
        return load_project(self.root)

    @cached_property
    def table(self) -> models.ProjectTable:
        """Outside a project, the defaults."""
        return load_table(self.root).table if self.root else models.ProjectTable()

    @cached_property
    def settings(self) -> Settings:
        return read_settings(self.variables, self.environ, self.table, self.root or self.cwd)

    def show(self, data: object, text: str) -> None:
        self.console.data(json.dumps(data, indent=1) if self.as_json else text)
