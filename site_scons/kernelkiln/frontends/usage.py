"""Usage logs: one JSON object a line, appended by any number of processes."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import read_text
from kernelkiln.base.quantities import MIB, count
from kernelkiln.base.tools import Notify
from kernelkiln.model.lazy import WHOLE_FILE, LazyFile
from kernelkiln.toolkits.binary import without_file_ids

FORMAT = 1
MAX_LOG_BYTES = 256 * MIB
# A process that dies mid-line leaves a stump, which the next one's record then follows on the same line.
_RECORD = re.compile(r"\{[^{}]*\}")
_NAMING_KEYS = ("instance", "kernel", "variable")


def _names_something(record: object) -> bool:
    return isinstance(record, dict) and any(isinstance(record.get(key), str) for key in _NAMING_KEYS)


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None


def _all_records(text: str, where: str, note: Notify) -> list[dict[str, Any]]:
    """A library's name an `instance`, and those of a lazy file a `kernel` or a `variable`."""
    records = list(filter(_names_something, map(_decoded, set(_RECORD.findall(text)))))
    for record in records:
        version = record.get("format")
        if not isinstance(version, int):
            shown = json.dumps(record)[:200]
            raise KilnError(f'{where} has a record whose "format" is no whole number; remove it: {shown}')
        if version != FORMAT:
            raise KilnError(f"{where} is in usage format {version}; upgrade kernelkiln to read it")
    if not records and ("\n" in text.strip() or text.strip()[:1] not in ("", "{")):
        raise KilnError(f"{where} is not a usage log; write one by running with KERNELKILN_USAGE_LOG=FILE")
    lines = {line.strip() for line in text.splitlines()} - {""}
    if damaged := sum(not _names_something(_decoded(line)) for line in lines):
        note(f"{where}: dropped {count(damaged, 'record')} that a dying process cut short, or that is no usage record")
    return records


def usage_records(text: str, library: str, where: str, note: Notify) -> list[dict[str, object]]:
    """The library's own. Each has an `instance`, and those of an operator's call may have a `family` and a `shape`."""
    records = _all_records(text, where, note)
    own = [record for record in records if record.get("library") == library and isinstance(record.get("instance"), str)]
    if own and len(own) < len(records):
        note(f"{where}: left out {count(len(records) - len(own), 'record')} of other libraries")
    return own


def parse_usage(text: str, library: str, where: str, note: Notify = lambda _: None) -> set[str]:
    """The names of the library's instances that the log lists."""
    return {str(record["instance"]) for record in usage_records(text, library, where, note)}


def _logs(path: Path) -> Iterator[tuple[str, str]]:
    """The text and the name of each."""
    for file in sorted(file for file in path.iterdir() if file.is_file()) if path.is_dir() else [path]:
        yield read_text(file, MAX_LOG_BYTES), str(file)


def read_usage(path: Path, library: str, note: Notify = lambda _: None) -> set[str]:
    return {name for text, where in _logs(path) for name in parse_usage(text, library, where, note)}


class UsedKernels(frozenset[tuple[str, str]]):
    """Those of lazy files, each with its file's name. A variable counts as `WHOLE_FILE`.

    The names lack module ids, which change with any edit of the file.
    """

    def of(self, file: LazyFile) -> set[str]:
        return {name for name in (WHOLE_FILE, *file.kernels) if (file.name, without_file_ids(name)) in self}


def read_used_kernels(path: Path, note: Notify) -> UsedKernels:
    records = (record for text, where in _logs(path) for record in _all_records(text, where, note))
    own = (record for record in records if "instance" not in record)
    used = UsedKernels((str(each.get("file")), without_file_ids(str(each.get("kernel", WHOLE_FILE)))) for each in own)
    if not used:
        note(f"{path} names no kernel of a lazy file")
    return used
