"""`kernelkiln tune`."""

from __future__ import annotations

import contextlib
import json
import math
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from kernelkiln.base.errors import KilnError, suggest
from kernelkiln.base.files import digest, file_digest, write_atomic
from kernelkiln.base.quantities import count, show_seconds, some
from kernelkiln.cli.call import Call
from kernelkiln.frontends import usage
from kernelkiln.frontends.manifest import tuned
from kernelkiln.library.layout import Layout
from kernelkiln.library.record import Record, read_record
from kernelkiln.model.arch import named
from kernelkiln.release.invoke import run_scons
from kernelkiln.toolkits.gpus import Gpu, find_driver
from kernelkiln.tuning.choosing import slowdown
from kernelkiln.tuning.protocol import Prepare
from kernelkiln.tuning.results import TUNE_FOLDER, Measured, Results, read_results
from kernelkiln.tuning.shapes import Shape, read_shapes, show
from kernelkiln.tuning.tasks import Tuned
from kernelkiln.tuning.trials import Trials, Unprepared

_OWN_VARIABLES = {"shapes": "", "tolerance": "3%", "patience": "30"}


@dataclass(frozen=True)
class _Run:
    """`call` has only the variables of a build."""

    call: Call
    gpu: Gpu
    tolerance: float
    patience_seconds: float

    @property
    def layout(self) -> Layout:
        return Layout(self.call.settings.build / TUNE_FOLDER / "build", self.call.project.library)


def _number(name: str, text: str, below: float, example: str) -> float:
    with contextlib.suppress(ValueError):
        value = float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
        if 0 <= value < below:
            return value
    raise KilnError(f"{name}={text} is out of range, or no number; write it like {name}={example}")


def _workloads(call: Call, named_file: str) -> list[tuple[Tuned, list[Shape]]]:
    operators = {family.name: Tuned(family, family.operator) for family in call.project.families if family.operator}
    for name in call.operands:
        if name not in operators:
            raise KilnError(f"no family '{name}' has an [operator] in its manifest" + suggest(name, operators))
    if not operators:
        raise KilnError("there is nothing to tune; describe a family with [operator] in its kernel.toml")
    found = []
    for name in dict.fromkeys(call.operands or operators):
        family, operator = operators[name].family, operators[name].operator
        own = call.project.root / family.folder / operator.shapes if operator.shapes else None
        path = call.cwd / Path(named_file).expanduser() if named_file else call.settings.usage or own
        shapes = read_shapes(path, call.project.library, family, operator, call.console.say) if path else []
        if shapes:
            found.append((operators[name], shapes))
        else:
            call.console.say(f"{name} has no shapes in {path}" if path else f"{name} has no shapes")
    if not found:
        raise KilnError(
            "name the shapes with shapes=FILE: lines such as `m=1 n=4096`, a CSV file, or the log of a program that "
            "ran with KERNELKILN_USAGE_LOG=FILE and KERNELKILN_USAGE_SHAPES=1"
        )
    return found


def _build_candidates(run: _Run, workloads: list[tuple[Tuned, list[Shape]]]) -> Record:
    call, wanted = run.call, run.layout.build.with_name("candidates.jsonl")
    names = {name: None for operator, shapes in workloads for shape in shapes for name in operator.candidates(shape)}
    records = ({"format": usage.FORMAT, "library": call.project.library, "instance": name} for name in names)
    write_atomic(wanted, "".join(json.dumps(record) + "\n" for record in records))
    variables = {"arch": f"sm_{run.gpu.number}", **call.variables, "usage": str(wanted), "build": str(run.layout.build)}
    run_scons(call.project.root, variables, aside=True)
    return read_record(run.layout.record)


def _task(run: _Run, record: Record, operator: Tuned, shape: Shape, scratch: str) -> Prepare:
    folder, described = run.call.project.root / operator.family.folder, operator.operator
    return Prepare(
        library=record.library,
        path=str(run.layout.dispatcher),
        needs_torch=bool(record.torch),
        params=[(passing.param.name, passing.kind, passing.bits) for passing in described.passings],
        tensors=operator.tensors(shape),
        values=operator.values(shape),
        reference=str(folder / described.reference) if described.reference else "",
        max_error=described.max_error,
        scratch=scratch,
    )


def _earlier_results(run: _Run, record: Record, operator: Tuned, shape: Shape) -> Results:
    """Those of the same code on the same kind of GPU, or none."""
    task, name = _task(run, record, operator, shape, ""), operator.family.name
    files = [run.layout.lib / library.file for library in record.libraries if library.instances]
    if task.reference:
        files.append(Path(task.reference))
    described = repr(operator.operator.operands), task.max_error, run.patience_seconds
    fingerprint = digest(run.gpu.name, *described, *map(file_digest, files))
    earlier = (r for r in read_results(run.call.settings.build) if (r.family, r.fingerprint) == (name, fingerprint))
    return next(earlier, Results(1, name, run.gpu.name, fingerprint))


def _measure(run: _Run, record: Record, operator: Tuned, shapes: list[Shape]) -> Results:
    say, build = run.call.console.say, run.call.settings.build
    results = _earlier_results(run, record, operator, shapes[0])
    results.shapes = [measured for measured in results.shapes if measured.shape in shapes]
    left = [shape for shape in shapes if shape not in [measured.shape for measured in results.shapes]]
    built = {name for library in record.libraries for name in library.instances}
    say(f"{results.family}: {count(len(shapes), 'shape')} on {run.gpu}, {len(results.shapes)} of them timed before")
    began = time.monotonic()
    with contextlib.closing(Trials(run.patience_seconds)) as trials:
        for done, shape in enumerate(left, 1):
            measured = Measured(shape)
            candidates = [name for name in operator.candidates(shape) if name in built and name not in results.dropped]
            with tempfile.TemporaryDirectory(dir=build / TUNE_FOLDER) as scratch:
                task = _task(run, record, operator, shape, scratch)
                try:
                    dropped = trials.measure(task, candidates, measured) if candidates else {}
                except Unprepared as error:
                    source = f" (with {task.reference})" if task.reference else ""
                    say(f"left out {show(shape)}: {error}{source}")
                    continue
            for name, why in dropped.items():
                results.dropped[name] = f"on {show(shape)} {why}"
                say(f"dropped {name}: {results.dropped[name]}")
            if measured.refused:
                why = next(iter(measured.refused.values()))
                say(f"{some(list(measured.refused))} refused {show(shape)}: {why}")
            results.shapes.append(measured)
            results.save(build)
            fastest = sorted(results.times(measured).items(), key=lambda pair: pair[1])[:1]
            outcome = "".join(f"{name} in {microseconds:.1f} us" for name, microseconds in fastest)
            seconds_left = show_seconds((time.monotonic() - began) / done * (len(left) - done))
            say(f"[{done}/{len(left)}] {show(shape)}: {outcome or 'no candidate takes it'}; {seconds_left} left")
    return results


def _write_table(run: _Run, record: Record, operator: Tuned, results: Results) -> dict[str, object]:
    """Rows for axis values that this run did not time stay as they were."""
    family, served = operator.family, [measured for measured in results.shapes if results.times(measured)]
    if not served:
        raise KilnError(f"no candidate of {family.name} gave a right result on any shape; the lines above say why")
    kept = results.kept = operator.kept(results, served, run.tolerance)
    results.save(run.call.settings.build)
    groups = {operator.group(measured.shape) for measured in served}
    earlier = (row for table in family.tables if table.gpu == run.gpu.name for row in table.rows)
    rows = [row for row in earlier if operator.group(row.shape) not in groups]
    rows += [operator.row(measured, kept) for measured in served]
    archs = [named(library.arch) for library in record.libraries if kept[0] in library.instances]
    arch = max(archs, key=lambda arch: (bool(arch.fit(run.gpu.number, record.cuda)), arch.number, arch.suffix == "a"))
    table = tuned.TunedTable(tuned.FORMAT, run.gpu.name, run.gpu.number, arch.sm, run.tolerance, rows)
    path = tuned.table_path(run.call.project.root / family.folder, run.gpu.name)
    write_atomic(path, tuned.table_text(table))
    timed = {name for measured in served for name in measured.microseconds}
    ratio = slowdown(list(map(results.times, served)), kept)
    summary = f"kept {len(kept)} of {count(len(timed), 'candidate')} for {count(len(served), 'shape')}"
    summary += f", {ratio - 1:.1%} slower than the best in geometric mean; wrote {path}"
    return {"summary": f"{family.name}: {summary}", "table": str(path), **msgspec.to_builtins(results)}


def tune(call: Call) -> int:
    given = {name.lower(): text for name, text in call.variables.items()}
    own = {name: given.get(name, default) for name, default in _OWN_VARIABLES.items()}
    call = replace(call, variables={n: text for n, text in call.variables.items() if n.lower() not in own})
    tolerance = _number("tolerance", own["tolerance"], 1, "3%")
    patience_seconds = _number("patience", own["patience"], math.inf, "30")
    workloads = _workloads(call, own["shapes"])
    driver = find_driver()
    if not driver.gpus:
        raise KilnError(
            f"tuning needs a GPU, and {driver.error or 'none was found'}; run it where the kernels will run"
        )
    run = _Run(call, driver.gpus[0], tolerance, patience_seconds)
    for operator, shapes in workloads:
        # Mistakes in the manifest show before the long build.
        operator.values(shapes[0])
        if reference := operator.operator.reference:
            file_digest(call.project.root / operator.family.folder / reference)
    record = _build_candidates(run, workloads)
    found = [_write_table(run, record, each, _measure(run, record, each, shapes)) for each, shapes in workloads]
    lines = [str(entry["summary"]) for entry in found]
    call.show(found, "\n".join([*lines, "`kernelkiln report` shows who wins where."]))
    return 0
