"""What is said while the kernels of lazy files are compiled."""

import re
import shlex
import textwrap
from collections.abc import Mapping

from kernelkiln.base.quantities import count, show_seconds
from kernelkiln.engine.lazy_kernels import Job
from kernelkiln.model.items import Item
from kernelkiln.model.lazy import WHOLE_FILE
from kernelkiln.model.outcome import Ending
from kernelkiln.report.condense import condensed_errors
from kernelkiln.report.console import Console
from kernelkiln.report.failures import Provenance, out_of_memory
from kernelkiln.report.names import template_of
from kernelkiln.schedule.events import Cause, Ended, Event, Failed, Noted, Started

_ROOT = re.compile(r"/@@\w+\*?/")


def _subject(job: Job) -> str:
    if WHOLE_FILE in job.kernels:
        kernels = f"all {count(len(job.device_pass.kernels), 'kernel')}" if job.device_pass.kernels.keys() else "all"
    else:
        kernels = count(len(job.kernels), "kernel") if job.kernels[1:] else template_of(job.kernels[0])
    return f"{kernels} of {job.payload.file.name} for {job.device_pass.arch}"


def _why_whole(job: Job) -> str:
    if not job.reason:
        return ""
    kernel, why = job.reason
    return f", since {template_of(kernel)} " + re.sub(r"_Z\w+", lambda name: template_of(name[0]), why)


class KernelProgress:
    """It listens to the engine, and says one line for each compile. `occasion` ends that line."""

    def __init__(self, console: Console, jobs: Mapping[Item, Job], occasion: str, verbose: bool) -> None:
        self._console, self._jobs, self._occasion, self._verbose = console, jobs, occasion, verbose
        self._started: set[Item] = set()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Started) and (item := event.unit.members[0]) not in self._started:
            self._started.add(item)
            job = self._jobs[item]
            self._console.say(f"compiling {_subject(job)}{_why_whole(job) or self._occasion}")
            if self._verbose:
                self._console.text(shlex.join(event.command))
        elif isinstance(event, Ended) and event.attempt.ending is Ending.COMPILED and self._verbose:
            took = show_seconds(event.attempt.seconds)
            self._console.say(
                f"compiled {_subject(self._jobs[event.unit.members[0]])} in {took}\n{event.attempt.log}".rstrip()
            )
        elif isinstance(event, Failed):
            self._console.error(self._account_of(event))
        elif isinstance(event, Noted):
            self._console.say(event.text)

    def _account_of(self, failure: Failed) -> str:
        subject = _subject(self._jobs[failure.culprits[0]])
        if failure.cause is Cause.MEMORY:
            return out_of_memory(failure, Provenance(subject))
        said = _ROOT.sub("", condensed_errors(failure.log)) or failure.cause.value
        return f"{subject} did not compile:\n{textwrap.indent(said, '  ')}"
