"""What was measured of the last build that compiled or fetched anything, kept for `kernelkiln report`."""

import contextlib
import enum
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

from kernelkiln.base.errors import KilnError
from kernelkiln.base.files import digest, write_atomic, write_if_changed
from kernelkiln.model.contents import Contents, Kernel
from kernelkiln.model.plan import Reason
from kernelkiln.model.timing import Timed, Trace


class EntryPoint(str, enum.Enum):
    """How a build came to kernelkiln. From `INSIDE`, it takes its variables from the environment."""

    SCONS = "scons"
    RUN = "run"
    INSIDE = "inside"

    def switch(self, name: str, value: object) -> str:
        """A variable, as it is set here."""
        return f"KERNELKILN_{name.upper()}={value}" if self is EntryPoint.INSIDE else f"{name}={value}"


class Outcome(str, enum.Enum):
    """Where a file's object came from."""

    COMPILED = "compiled"
    CACHED = "from the cache"
    CURRENT = "up to date"
    OWN_PROCESS = "compiled in its own process"
    IN_VAIN = "compiled in vain"
    FAILED = "failed"


class FileEntry(msgspec.Struct, omit_defaults=True):
    """One file or instance, with what its object holds. Jobs name it by its `node`."""

    name: str
    arch: str
    outcome: Outcome
    node: str = ""
    output: str = ""
    why: Reason | None = None
    not_fused: Reason | None = None
    not_cached: Reason | None = None
    sha256: str = ""
    contents: Contents = msgspec.field(default_factory=Contents)
    # What its compile took, in whichever build that was.
    seconds: float = 0.0


class KernelChange(msgspec.Struct):
    """A kernel of a file that an earlier build had too. One that came or went lacks `before` or `after`."""

    file: str
    before: Kernel | None
    after: Kernel | None


class JobEntry(msgspec.Struct):
    """One attempt at a unit. Its `actions` are what its worker measured, and the predictions were made before it."""

    unit: str
    family: str
    arch: str
    members: list[str]
    began: float
    predicted_seconds: float
    predicted_bytes: int
    fixed_seconds: float
    ended: float = 0.0
    ending: str = "stopped"
    next_step: str = ""
    peak_bytes: int = 0
    cpu_seconds: float = 0.0
    host: str = ""
    actions: list[Timed] = []
    is_forked: bool = False
    trace: Trace = {}
    pieces: int = 1
    why_whole: str = ""
    # From all of its flags, wherever they were given: the one that optimises less, and the headers of `-include`.
    reduced_optimisation: str = ""
    forced_includes: list[str] = []
    # An estimate of the CPU time that plain compiles of its members would have taken.
    plain_seconds: float = 0.0

    @property
    def nodes(self) -> list[str]:
        return [f"{member}@{self.arch}" for member in self.members]


class Moment(msgspec.Struct, array_like=True):
    """The pool at one time."""

    time: float
    used_bytes: int
    limit_bytes: int
    running: int
    waiting_for_memory: bool


class FarmEntry(msgspec.Struct):
    """The farm that a build had. The bytes are those of blobs, as they travelled."""

    address: str
    slots: int
    sent_bytes: int = 0
    received_bytes: int = 0


class Journal(msgspec.Struct):
    """One build. Times count from its start. `earlier` are the objects of earlier builds that are still there."""

    format: Literal[2]
    library: str
    cuda: str
    targets: list[str]
    cores: int
    memory_bytes: int
    jobs: list[JobEntry] = []
    moments: list[Moment] = []
    entry_point: EntryPoint = EntryPoint.SCONS
    command: list[str] = []
    started: str = ""
    seconds: float = 0.0
    # The machine's, where `cores` may be fewer, and the variables that were given with their origins.
    usable_cores: int = 0
    variables: dict[str, tuple[str, str]] = {}
    files: list[FileEntry] = []
    earlier: list[FileEntry] = []
    changes: list[KernelChange] = []
    farm: FarmEntry | None = None

    @property
    def farm_slots(self) -> int:
        """0 unless a farm did any work."""
        return self.farm.slots if self.farm and any(step.worker for job in self.jobs for step in job.actions) else 0

    @property
    def all_cores(self) -> int:
        return self.cores + self.farm_slots


def as_unicode(text: str) -> str:
    """A file's name need not be UTF-8, and a journal is."""
    return os.fsencode(text).decode(errors="replace")


def read_journal(path: Path) -> Journal:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Journal)
    except (FileNotFoundError, msgspec.DecodeError):
        raise KilnError(
            f"no compile is recorded in {path.parents[2]}; run scons first, or `kernelkiln run`, "
            "or name a folder with build="
        ) from None


def _sign(tools: Path, folder: str | Path) -> Path:
    return tools / "runs" / "last" / digest(os.path.realpath(folder))[:16]


def save_journal(journal: Journal, path: Path, tools: Path, folders: Iterable[str | Path]) -> None:
    """Each of the `folders` gets a sign to it, which lies outside the tree."""
    with contextlib.suppress(OSError):
        write_atomic(
            path, as_unicode(json.dumps(msgspec.to_builtins(journal), ensure_ascii=False, separators=(",", ":")))
        )
        for folder in folders:
            write_if_changed(_sign(tools, folder), str(path))


def journal_signed_in(tools: Path, folder: Path) -> Path | None:
    """That of the last build of this folder's sources, wherever it ran."""
    with contextlib.suppress(OSError):
        return Path(os.fsdecode(_sign(tools, folder).read_bytes()))
    return None
