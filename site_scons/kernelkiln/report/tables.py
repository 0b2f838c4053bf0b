"""The tables of the report's page, as data that the page draws a part at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelkiln.model.timing import Traced
from kernelkiln.report.farm import action_rows, farm_line
from kernelkiln.report.in_force import may_add_time_trace
from kernelkiln.report.includes import show_places
from kernelkiln.report.instances import instance_row
from kernelkiln.report.kernels import by_importance, kernel_of, kernels_of, what_changed
from kernelkiln.report.names import demangled
from kernelkiln.report.reasons import QUESTIONS, causes
from kernelkiln.report.summary import Report
from kernelkiln.state.journal import FileEntry

TEXT, NUMBER, SECONDS, BYTES, STEPS = "text", "number", "seconds", "bytes", "steps"


class Table(NamedTuple):
    """`columns` are its heads, each with the kind of its cells. A cell of `STEPS` has seconds by step."""

    title: str
    note: str
    columns: dict[str, str]
    rows: Sequence[Sequence[Any]]


def _remarks(file: FileEntry) -> str:
    told = (f"{question}: {reason}" for field, question in QUESTIONS.items() if (reason := getattr(file, field)))
    return "; ".join(told) or file.outcome.value


def _files(report: Report) -> Table:
    pairs = ((instance_row(file, report.measures), _remarks(file)) for file in report.journal.files)
    rows = [
        (
            row.name,
            row.arch,
            row.seconds,
            row.steps,
            row.kernels,
            row.code_bytes,
            row.registers,
            row.spill_bytes,
            remarks,
        )
        for row, remarks in sorted(pairs, key=lambda pair: (not pair[0].steps, -pair[0].seconds, pair[0].name))
    ]
    note = (
        "Files that were compiled together get equal shares of their common steps. A file that this build did not "
        "compile shows the time of its last compile. Registers and spills are the highest among its kernels."
    )
    columns = {"file": TEXT, "architecture": TEXT, "time": SECONDS, "steps": STEPS, "kernels": NUMBER, "code": BYTES}
    return Table("Files", note, columns | {"registers": NUMBER, "spilled bytes": NUMBER, "reasons": TEXT}, rows)


def _critical_path(report: Report) -> Table:
    idle = "no compile was running (configuring, linking or other work)"
    parts = report.measures.critical_path if report.journal.jobs else []
    rows = [(part.name or idle, part.began, part.ended - part.began, part.steps) for part in parts]
    note = "The compiles that set the build's length. Each waited for the core or the result of the one before."
    return Table("Critical path", note, {"files": TEXT, "start": SECONDS, "time": SECONDS, "steps": STEPS}, rows)


def _costs(report: Report) -> dict[str, Table]:
    itself = report.measures.traced(Traced.TEMPLATE_ITSELF)
    how = "Measured in cicc by nvcc's time trace." if report.is_traced else "Measured in cudafe++ and cicc."
    if may_add_time_trace(report.journal):
        how += f" Build with {report.journal.entry_point.switch('time_trace', 1)} to time templates and kernels too."
    families, shown_path = report.families, report.measures.shown_path
    kernels = [
        (name, report.optimised.get(name, 0), report.assembled.get(name, 0))
        for name in report.optimised | report.assembled
    ]
    return {
        "headers": Table(
            "Headers",
            f"The time of a header includes that of the headers it includes, unless they were read before. {how}",
            {"header": TEXT, "parsing": SECONDS, "included by": TEXT},
            [
                (shown_path(name), time, show_places(report.includes.get(name, ())))
                for name, time in report.headers.items()
            ],
        ),
        "families": Table(
            "Kernel families",
            "The instances of each kernel template. For a generic wrapper kernel, the family is the class or lambda "
            "that it runs. The time is an estimate for cicc's optimiser and ptxas.",
            {"family": TEXT, "instances": NUMBER, "time": SECONDS, "wrapper": TEXT},
            [
                (name, len(families.instances[name]), time, families.wrappers[name])
                for name, time in families.seconds.items()
            ],
        ),
        "templates": Table(
            "Templates",
            "Measured in cicc by nvcc's time trace. What a library's header instantiates itself is under Headers.",
            {"template": TEXT, "with nested templates": SECONDS, "without them": SECONDS},
            [(name, seconds, itself.get(name)) for name, seconds in report.templates.items()],
        ),
        "costly-kernels": Table(
            "Kernels that took longest",
            "Measured by nvcc's time trace. Optimiser passes that work on a whole file are not counted.",
            {"kernel": TEXT, "optimiser": SECONDS, "ptxas": SECONDS},
            sorted(kernels, key=lambda row: -row[1] - row[2]),
        ),
    }


def _kernels(report: Report) -> dict[str, Table]:
    pairs = sorted(kernels_of(report.objects), key=lambda pair: (-(pair[1].spill_bytes or 0), -pair[1].code_bytes))
    changes = by_importance(report.journal.changes)
    names = demangled([*(kernel.name for _, kernel in pairs), *(kernel_of(change).name for change in changes)])
    place = {"kernel": TEXT, "architecture": TEXT, "file": TEXT}
    return {
        "changed": Table(
            "Kernels that changed",
            "Since the last build in this folder.",
            place | {"change": TEXT},
            [(names[kernel_of(c).name], kernel_of(c).arch, c.file, what_changed(c)) for c in changes],
        ),
        "kernels": Table(
            "Kernels",
            "Read from the cubins. Kernels that spill registers to local memory come first.",
            place | {"registers": NUMBER, "spilled bytes": NUMBER, "stack bytes": NUMBER, "code": BYTES},
            [
                (
                    names[k.name] + " (wgmma serialised)" * k.wgmma_serialised,
                    k.arch,
                    file,
                    k.registers,
                    k.spill_bytes,
                    k.stack_bytes,
                    k.code_bytes,
                )
                for file, k in pairs
            ],
        ),
        "template-sizes": Table(
            "Size by kernel family",
            "Before compression. If several objects hold the same kernel, the linker keeps every copy.",
            {"family": TEXT, "kernels": NUMBER, "code": BYTES, "duplicated code": BYTES},
            report.template_sizes,
        ),
    }


def _reasons(report: Report) -> Table:
    found = (
        (question, cause) for field, question in QUESTIONS.items() for cause in causes(report.journal.files, field)
    )
    rows = [(question, len(cause.files), str(cause)) for question, cause in found]
    return Table(
        "Reasons",
        "Why files were compiled, not fused or not cached.",
        {"question": TEXT, "files": NUMBER, "cause": TEXT},
        rows,
    )


def _jobs(report: Report) -> Table:
    rows = [
        (
            report.measures.name(job),
            job.ended - job.began,
            job.peak_bytes,
            job.predicted_seconds,
            job.predicted_bytes,
            "; ".join(filter(None, [job.ending, job.next_step])),
        )
        for job in sorted(report.journal.jobs, key=lambda job: job.began)
    ]
    columns = {
        "files": TEXT,
        "time": SECONDS,
        "peak memory": BYTES,
        "predicted time": SECONDS,
        "predicted memory": BYTES,
    }
    return Table(
        "Jobs", "Each compile, with what the scheduler expected before it started.", columns | {"result": TEXT}, rows
    )


def _actions(report: Report) -> Table:
    rows = [(report.measures.name(row.job), *row[1:]) for row in action_rows(report.journal)]
    columns = {"files": TEXT, "program": TEXT, "ran on": TEXT, "start": SECONDS, "time": SECONDS}
    note = f"{farm_line(report.journal)}. Failed attempts count as time in the queue."
    return Table("Actions", note, columns | {"in the queue": SECONDS, "in transfer": SECONDS}, rows)


def tables(report: Report) -> dict[str, Table]:
    """By their ids in the page. Empty ones are left out."""
    every = {"critical-path": _critical_path(report), "instances": _files(report), "reasons": _reasons(report)}
    every |= {**_costs(report), **_kernels(report), "jobs": _jobs(report), "actions": _actions(report)}
    return {name: table for name, table in every.items() if table.rows}
