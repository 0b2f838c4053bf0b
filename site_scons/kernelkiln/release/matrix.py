"""The cells of `[tool.kernelkiln.matrix]`: each toolkit with each group of targets."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from kernelkiln.frontends.manifest.expand import expand
from kernelkiln.frontends.manifest.models import Matrix
from kernelkiln.frontends.manifest.project import Project
from kernelkiln.model.arch import FIRST_WITH_SUFFIX, Target
from kernelkiln.model.version import Version
from kernelkiln.toolkits import catalog, spelling
from kernelkiln.toolkits.fit import Requirements, host_clashes
from kernelkiln.toolkits.gpus import gpu_numbers

ANY_TOOLKIT = "default"


@dataclass(frozen=True)
class Cell:
    """`arch` holds the group's targets that this toolkit can build, and `why_not` the reasons for the rest."""

    cuda: str
    group: str
    arch: tuple[str, ...]
    why_not: tuple[str, ...]

    @property
    def possible(self) -> bool:
        return bool(self.arch)

    @property
    def name(self) -> str:
        return f"{self.cuda}-{self.group}"

    @property
    def variables(self) -> dict[str, str]:
        return {"arch": ";".join(self.arch)} | ({} if self.cuda == ANY_TOOLKIT else {"cuda": self.cuda})


def toolkits(matrix: Matrix) -> tuple[str, ...]:
    return tuple(dict.fromkeys(matrix.cuda)) or (ANY_TOOLKIT,)


def _why_not(project: Project, target: Target, cuda: Version) -> str | None:
    first = catalog.first_toolkit(target)
    if catalog.is_dropped(target, cuda):
        return f"CUDA {cuda} dropped {target.sm}"
    if first and first > cuda:
        return f"{target.sm} needs CUDA {first}"
    forms = [Target(target.number, suffix) for suffix, least in FIRST_WITH_SUFFIX.items() if target.number >= least]
    supported = [form.sm for form in forms if not first or catalog.may_support(cuda, form)]
    expansion = expand(project.families, [target], cuda, supported, allow_empty=True)
    reasons = "; ".join(f"{skip.family}: {skip.why}" for skip in expansion.skipped)
    return None if expansion.instances else f"no kernel is left for {target.name} ({reasons})"


def make_cell(
    project: Project,
    cuda: str,
    group: str,
    installed: Collection[Version] | None = None,
    needs: Requirements | None = None,
) -> Cell:
    """With `installed`, nothing may be fetched, and a cell whose toolkit is not among them is impossible.

    So is one whose toolkit clashes with the `needs` of this machine.
    """
    request = spelling.parse(group, project.table.matrix.targets, gpu_numbers)
    if cuda == ANY_TOOLKIT:
        return Cell(cuda, group, tuple(map(str, request.targets)), ())
    if installed is not None and not any(version == cuda for version in installed):
        return Cell(cuda, group, (), (f"CUDA {cuda} is not installed, and offline=1 forbids fetching it",))
    if needs and (clashes := tuple(host_clashes(Version(cuda), needs))):
        return Cell(cuda, group, (), clashes)
    reasons = {str(target): _why_not(project, target, Version(cuda)) for target in request.targets}
    return Cell(
        cuda, group, tuple(name for name, why in reasons.items() if not why), tuple(filter(None, reasons.values()))
    )


def cells(project: Project) -> list[Cell]:
    matrix = project.table.matrix
    return [make_cell(project, cuda, group) for cuda in toolkits(matrix) for group in matrix.targets]


def for_ci(found: Sequence[Cell]) -> dict[str, list[dict[str, str]]]:
    """In the shape of a GitHub Actions matrix."""
    entries = [(cell, {"cuda": cell.cuda, "group": cell.group}) for cell in found]
    return {
        "include": [
            e | {"arch": ";".join(c.arch), "session": f"test-{c.group}({c.cuda})"} for c, e in entries if c.possible
        ],
        "impossible": [entry | {"why": "; ".join(cell.why_not)} for cell, entry in entries if not cell.possible],
    }
