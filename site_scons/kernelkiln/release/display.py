"""An audit and the matrix's results in words."""

from collections.abc import Sequence

from kernelkiln.base.quantities import count, show_size
from kernelkiln.release.audit import Audit
from kernelkiln.release.results import Result
from kernelkiln.report.plan import table
from kernelkiln.toolkits import catalog

MAX_PROBLEMS_SHOWN = 20


def audit_text(audit: Audit) -> str:
    parts = [f"audit of {audit.title}"]
    if audit.gpus:
        models = {f"sm_{number}": names[0].replace("RTX ", "") for number, names in catalog.GPUS.items()}
        rows = [(family, *fits.values()) for family, fits in audit.gpus.items()]
        parts.append(table([("runs on", *models.values()), ("", *models), *rows]))
    if audit.sizes:
        archs = sorted({arch for sizes in audit.sizes.values() for arch in sizes})
        rows = [
            (family, *(show_size(sizes[a]) if a in sizes else "-" for a in archs))
            for family, sizes in audit.sizes.items()
        ]
        parts.append(table([("object size", *archs), *rows]))
    lines = [f"note: {note}" for note in audit.notes] + [
        f"problem: {text}" for text in audit.problems[:MAX_PROBLEMS_SHOWN]
    ]
    verdict = f"failed with {count(len(audit.problems), 'problem')}" if audit.problems else "passed"
    lines.append(f"{verdict}: {count(audit.instances, 'instance')}, {show_size(audit.size_bytes)}, fit for {audit.tag}")
    return "\n\n".join([*parts, "\n".join(lines)])


def results_text(results: Sequence[Result]) -> str:
    rows = [(result.session, result.cuda, result.verdict.value, result.detail) for result in results]
    return table([("session", "cuda", "result", ""), *rows])
