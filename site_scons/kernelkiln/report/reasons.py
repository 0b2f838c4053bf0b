"""Why files were compiled, not fused or not cached, as closing lines and as JSON."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kernelkiln.base.quantities import count, some
from kernelkiln.model.plan import Reason
from kernelkiln.state.journal import FileEntry

MOST_CAUSES_SHOWN = 6
# Each question, by the field that answers it.
QUESTIONS = {"why": "why compiled", "not_fused": "not fused", "not_cached": "not cached"}


class Cause(NamedTuple):
    """The `files` that one cause applies to, and the distinct `details` of their reasons."""

    cause: str
    files: list[str]
    details: list[str]

    def __str__(self) -> str:
        if len(self.details) == 1:
            return self.details[0]
        examples = [detail.removeprefix(f"{self.cause}: ") for detail in self.details]
        return f"{self.cause}: {some(examples, 1 if len(examples[0]) > 60 else 2)}"


def causes(files: Sequence[FileEntry], field: str) -> list[Cause]:
    """The most common first."""
    found: dict[str, list[tuple[str, Reason]]] = defaultdict(list)
    for file in files:
        if reason := getattr(file, field):
            found[reason.cause].append((file.name, reason))
    grouped = (
        Cause(cause, [name for name, _ in entries], list(dict.fromkeys(str(reason) for _, reason in entries)))
        for cause, entries in found.items()
    )
    return sorted(grouped, key=lambda cause: -len(cause.files))


def reason_lines(files: Sequence[FileEntry], verbose: bool) -> Iterator[str]:
    """That a lone file was not fused goes without saying."""
    for file in files if verbose else ():
        for field, question in QUESTIONS.items():
            if reason := getattr(file, field):
                yield f"{file.name} [{file.arch}], {question}: {reason}"
    is_lone = sum(bool(file.why) for file in files) == 1
    for field, question in QUESTIONS.items():
        found = [] if is_lone and field == "not_fused" else causes(files, field)
        noun = "compile" if field == "not_cached" else "file"
        for cause in found[:MOST_CAUSES_SHOWN]:
            yield f"{question}, {count(len(cause.files), noun)}: {cause}"
        if rest := sum(len(cause.files) for cause in found[MOST_CAUSES_SHOWN:]):
            yield f"{question}, {count(rest, noun)}: for other reasons, which verbose=1 gives"


def reasons_json(files: Sequence[FileEntry]) -> dict[str, Any]:
    def row(file: FileEntry) -> dict[str, Any]:
        reasons = {field: getattr(file, field) for field in QUESTIONS}
        told = {field: reason and {"cause": reason.cause, "text": str(reason)} for field, reason in reasons.items()}
        return {"name": file.name, "arch": file.arch, "outcome": file.outcome.value, **told}

    counts = {field: {cause.cause: len(cause.files) for cause in causes(files, field)} for field in QUESTIONS}
    return {"files": list(map(row, files)), "causes": counts}
