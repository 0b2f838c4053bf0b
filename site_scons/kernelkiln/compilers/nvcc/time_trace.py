"""The time traces of cicc and ptxas, as `nvcc --fdevice-time-trace` asks for them."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from kernelkiln.compilers.nvcc.included import blamed_header, is_of_a_library
from kernelkiln.compilers.nvcc.listing import Step
from kernelkiln.model.timing import Trace, Traced

FIRST_TOOLKIT = "12.8"
SUFFIX = ".time-trace"
MOST_NAMES = 200
_KINDS = {
    "Processing Header File": Traced.HEADER,
    "Instantiating Template Class": Traced.TEMPLATE,
    "Instantiating Template Function": Traced.TEMPLATE,
    "LibNVVM": Traced.OPTIMISER,
    "OptFunction": Traced.OPTIMISED,
    "Optimizing compilation unit": Traced.ASSEMBLED,
}


class _Event(NamedTuple):
    began: int
    ended: int
    kind: Traced
    name: str


def flags_for_trace(step: Step) -> list[str]:
    """They change nothing in the step's output. ptxas only adds to a trace, so this writes an empty one."""
    if step.program == "cudafe++" or step.is_check:
        return []
    if step.program == "cicc":
        return ["--device-time-trace", step.output + SUFFIX]
    Path(step.output + SUFFIX).write_text('{"traceEvents":[]}')
    return ["--fdevice-time-trace", step.output + SUFFIX]


def _shortened(fields: dict[str, Any]) -> Any:
    """A template's arguments can fill kilobytes, so each event is cut down as soon as it is read."""
    if "ph" not in fields:
        return fields
    kind, arguments = _KINDS.get(fields.get("name", "")), fields.get("args", {})
    if kind is None or "dur" not in fields:
        return None
    name = str(arguments.get("detail") or arguments.get("name"))
    name = {Traced.TEMPLATE: name.partition(" [")[0], Traced.OPTIMISER: "all"}.get(kind, name)
    return _Event(fields["ts"], fields["ts"] + fields["dur"], kind, name)


def _add(events: Iterable[_Event], microseconds: dict[Traced, Counter[str]]) -> None:
    """What a library's header instantiates by being read is that header's. Any other template is its own."""
    stack: list[_Event] = []
    for event in sorted(events, key=lambda event: (event.began, -event.ended)):
        while stack and stack[-1].ended <= event.began:
            stack.pop()
        headers, length = [each.name for each in stack if each.kind is Traced.HEADER], event.ended - event.began
        if event.kind in (Traced.OPTIMISER, Traced.OPTIMISED, Traced.ASSEMBLED):
            microseconds[event.kind][event.name] += length
        elif not any(map(is_of_a_library, headers)):
            if stack and stack[-1].kind is Traced.HEADER:
                microseconds[Traced.HEADER][blamed_header(headers)] -= length
            elif stack:
                microseconds[Traced.TEMPLATE_ITSELF][stack[-1].name] -= length
            if event.kind is Traced.HEADER:
                microseconds[Traced.HEADER][blamed_header([*headers, event.name])] += length
            else:
                microseconds[Traced.TEMPLATE_ITSELF][event.name] += length
                is_recursion = any(each.name == event.name for each in stack)
                microseconds[Traced.TEMPLATE][event.name] += 0 if is_recursion else length
            stack.append(event)


def read_traces(folder: str) -> Trace:
    """Of all the steps that have left one below this folder. One that cannot be read is left out."""
    microseconds: dict[Traced, Counter[str]] = defaultdict(Counter)
    for path in Path(folder).rglob(f"*{SUFFIX}"):
        try:
            events = json.loads(os.fsdecode(path.read_bytes()), object_hook=_shortened, strict=False)["traceEvents"]
        except (ValueError, KeyError):
            continue
        _add(filter(None, events), microseconds)
    return {
        kind.value: {name: round(time / 1e6, 3) for name, time in times.most_common(MOST_NAMES) if time >= 500}
        for kind, times in microseconds.items()
    }
