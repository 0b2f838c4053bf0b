"""One piece of advice, and the measurements that all advice is drawn from."""

from dataclasses import dataclass

from kernelkiln.base.quantities import show_seconds
from kernelkiln.model.timing import Timed
from kernelkiln.report.analysis import Analysis
from kernelkiln.report.causes import ASSEMBLER, OPTIMISER, Part, due_to_headers, due_to_templates
from kernelkiln.report.measures import Measures
from kernelkiln.report.what_if import WhatIf
from kernelkiln.state.journal import JobEntry

# A change that gives something up, such as kernels or their speed, is ranked by this share of what it saves.
COSTLY, NEEDS_HARDWARE = 0.5, 0.1


@dataclass(frozen=True)
class Change:
    """`saved_seconds` is an estimate for the `remedy` of a `finding`. If it `is_bound`, less is likelier than more.

    `variable` is the build variable that the remedy sets. A report names each only once.
    """

    cause: str
    finding: str
    remedy: str
    saved_seconds: float
    is_bound: bool = False
    weight: float = 1
    variable: str = ""

    @property
    def estimate(self) -> str:
        return f"{'up to' if self.is_bound else 'about'} {show_seconds(self.saved_seconds)}"

    def __str__(self) -> str:
        return f"{self.finding} {self.remedy} Estimated saving: {self.estimate}."


class Evidence:
    """One build's measurements. `switch` spells a variable for the tool that ran the build."""

    def __init__(self, measures: Measures, analysis: Analysis) -> None:
        self.measures, self.analysis, self.journal = measures, analysis, measures.journal
        self.switch, self.what_if = self.journal.entry_point.switch, WhatIf(measures)
        self.of_headers, self.of_templates = due_to_headers(measures), due_to_templates(measures)

    def took(self, seconds: float) -> str:
        return f"{show_seconds(seconds)} ({seconds / self.measures.work_seconds:.0%} of the compile time)"

    def saved_without(self, part: Part) -> float:
        return self.what_if.saved(lambda job, step: step.seconds - part(job, step))

    def own_seconds(self, job: JobEntry, step: Timed) -> float:
        """The part of a step that goes into the job's own kernels."""
        return step.seconds if step.load in (OPTIMISER, ASSEMBLER) else self.of_templates(job, step)
