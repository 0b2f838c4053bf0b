"""Where a build's costly headers are included."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from kernelkiln.base.quantities import count, some
from kernelkiln.model.timing import IncludeLine, is_same_header
from kernelkiln.report.measures import Measures
from kernelkiln.state.journal import JobEntry


class Place(NamedTuple):
    """A file and line, a flag or a manifest's key. `files` counts the compiled files that get the header from there."""

    place: str
    files: int

    def __str__(self) -> str:
        return f"{self.place} (for {count(self.files, 'file')})" if self.files > 1 else self.place


def _place(job: JobEntry, include: IncludeLine, measures: Measures) -> str:
    is_direct = include.member is not None or not include.path
    if is_direct and (forced := [name for name in job.forced_includes if is_same_header(name, include.header)]):
        return f"the flag -include {measures.shown_path(forced[0])}"
    if not include.path:
        return f"`headers` in the manifest of {job.family}"
    return measures.shown_path(include.path) + (f":{include.line}" if include.line else "")


def include_places(measures: Measures) -> dict[str, list[Place]]:
    """By header. The place that serves most files comes first."""
    served: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for job, step in measures.steps():
        for include in step.includes:
            member = step.member if include.member is None else include.member
            members = job.members if member is None else [job.members[member]]
            served[include.header][_place(job, include, measures)].update(members)
    return {
        header: sorted((Place(name, len(files)) for name, files in places.items()), key=lambda p: (-p.files, p.place))
        for header, places in served.items()
    }


def show_places(places: Collection[Place]) -> str:
    return some(list(map(str, places)))
