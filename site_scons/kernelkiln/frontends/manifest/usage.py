"""Usage logs: one JSON object a line, appended by any number of processes."""

import json
import re
from pathlib import Path

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import read_text
from kernelkiln.base.quantities import MIB, count
from kernelkiln.base.tools import Notify

FORMAT = 1
MAX_LOG_BYTES = 256 * MIB
# A process that dies mid-line leaves a stump, which the next one's record then follows on the same line.
_RECORD = re.compile(r"\{[^{}]*\}")


def _is_record(line: str) -> bool:
    try:
        return isinstance(json.loads(line)["instance"], str)
    except (ValueError, KeyError, TypeError):
        return False


def usage_records(text: str, library: str, where: str, note: Notify) -> list[dict[str, object]]:
    """The library's own. Each has an `instance`, and those of an operator's call may have a `family` and a `shape`."""
    own, records, others = [], 0, 0
    for candidate in set(_RECORD.findall(text)):
        try:
            record = json.loads(candidate)
        except ValueError:
            continue
        if not isinstance(record.get("instance"), str):
            continue
        version = record.get("format")
        if not isinstance(version, int):
            raise KilnError(f'{where} has a record whose "format" is no whole number; remove it: {candidate[:200]}')
        if version != FORMAT:
            raise KilnError(f"{where} is in usage format {version}; upgrade kernelkiln to read it")
        records += 1
        if record.get("library") == library:
            own.append(record)
        else:
            others += 1
    if not records and ("\n" in text.strip() or text.strip()[:1] not in ("", "{")):
        raise KilnError(f"{where} is not a usage log; write one by running with KERNELKILN_USAGE_LOG=FILE")
    lines = {line.strip() for line in text.splitlines()} - {""}
    if damaged := sum(not _is_record(line) for line in lines):
        note(f"{where}: dropped {count(damaged, 'record')} that a dying process cut short, or that is no usage record")
    if others and own:
        note(f"{where}: left out {count(others, 'record')} of other libraries")
    return own


def parse_usage(text: str, library: str, where: str, note: Notify = lambda _: None) -> set[str]:
    """The names of the library's instances that the log lists."""
    return {str(record["instance"]) for record in usage_records(text, library, where, note)}


def read_usage(path: Path, library: str, note: Notify = lambda _: None) -> set[str]:
    files = sorted(file for file in path.iterdir() if file.is_file()) if path.is_dir() else [path]
    return {name for file in files for name in parse_usage(read_text(file, MAX_LOG_BYTES), library, str(file), note)}
