"""The compiles and links that one `kernelkiln run` saw."""

import json
from pathlib import Path
from typing import Literal

import msgspec

from kernelkiln.base.files import digest, write_atomic
from kernelkiln.settings import Settings

RECORD_FILE = "commands.json"


def run_folder(settings: Settings, cwd: Path) -> Path:
    """Where the last run from a folder left its record and journal. Nothing is written into the tree."""
    return settings.build if "build" in settings.given else settings.tools / "runs" / digest(str(cwd))[:16]


class Command(msgspec.Struct, omit_defaults=True):
    """An entry of a compilation database. A link has no `file`. `goals` are the targets that its Make was given."""

    directory: str
    file: str
    command: str = ""
    arguments: list[str] = []
    output: str = ""
    goals: list[str] = []


class RunRecord(msgspec.Struct):
    """The compiles and links that one run saw."""

    format: Literal[1]
    compiles: list[Command]
    links: list[Command]


def write_record(record: RunRecord, folder: Path) -> None:
    """A file's name need not be UTF-8, and msgspec's JSON must be."""
    write_atomic(folder / RECORD_FILE, json.dumps(msgspec.to_builtins(record), separators=(",", ":")))


def last_compiles(folder: Path) -> list[Command]:
    """What the last run that left its record in this folder compiled, if that can be read."""
    try:
        return msgspec.convert(json.loads((folder / RECORD_FILE).read_bytes()), RunRecord).compiles
    except (OSError, ValueError, msgspec.ValidationError):
        return []
