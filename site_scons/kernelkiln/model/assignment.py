"""What the build asks of a worker. It travels as one line of JSON, and so does each answer."""

import enum
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kernelkiln.model.lazy import Laziness
from kernelkiln.model.path_use import PathUse

ANSWER_PREFIX = "kernelkiln-answer "
# Before that, a directed worker answers for each member of a forked unit, as it ends.
MEMBER_PREFIX = "kernelkiln-member "
# A worker asks for entries of the remote store, and waits for the line `FETCHED`. It also offers its own.
FETCH_PREFIX, OFFER_PREFIX, FETCHED = "kernelkiln-fetch ", "kernelkiln-offer ", "fetched\n"
# A forked unit with more passes than this, for the host and each architecture, ends one before it begins the next.
MOST_PASSES_SIDE_BY_SIDE = 3


class Way(str, enum.Enum):
    """How a unit's members share work."""

    WHOLE = "one file, by one run of the compiler"
    ALONE = "one file, step by step"
    HOST = "one C or C++ file, in place of another tool's compiler"
    FORKED = "files that share the parse of their headers"
    FUSED = "files that share a translation unit"
    KERNELS = "some kernels of a lazy file"


class Source(NamedTuple):
    """One member of a unit. Generated code has its `text`, and lies at `path` when it is compiled alone.

    Its module id follows from `module_name`, and from where the `root` lies if it has one. Messages call it `place`.
    """

    label: str
    path: str
    text: str = ""
    module_name: str = ""
    place: str = ""
    root: str = ""

    @property
    def main_file(self) -> str:
        """What the front ends are told that they compile. Generated code does not depend on the build's folder."""
        return "unit.cu" if self.text else self.path


def member_object(scratch: str, position: int) -> str:
    """Where a compile leaves one member's object."""
    return f"{scratch}/{position}/unit.o"


def fork_library_note(scratch: str) -> str:
    """Where the path of `StepOptions.fork_library` may appear while a compile of one file runs."""
    return f"{scratch}/fork-library"


class Dividing(NamedTuple):
    """Whether cicc's work is divided by kernel: into so many `pieces` at most, or with 0 wherever that pays.

    If there is a reason `against` it, that is only told where it would have paid.
    """

    pieces: int = 1
    against: str = ""


class StepOptions(NamedTuple):
    """What nvcc's steps get beyond what nvcc gives them. `cut_flags` are for the host compile of a fused unit."""

    environ: dict[str, str] | None = None
    # What is added for a step that may take huge pages.
    huge_page_environ: dict[str, str] | None = None
    host_is_gcc: bool = True
    host_flags: Sequence[str] = ()
    cut_flags: Sequence[str] = ()
    may_split_ptxas: bool = False
    # Whether the host compile may come before the fatbin, which is then put into its object.
    may_patch_object: bool = False
    is_relocatable: bool = False
    # Without it, the front ends of a forked unit or of pieces share nothing.
    fork_library: str = ""
    # Whether the host compiles of a forked unit share a precompiled header.
    precompiles: bool = False
    # Whether cicc and ptxas write time traces.
    traces: bool = False
    # If it is given, the kernels are left for their first use.
    laziness: Laziness | None = None
    dividing: Dividing = Dividing()


class Caching(NamedTuple):
    """What a worker needs in order to observe its programs, to name their inputs and to cache its steps.

    Without a `platform`, no step is cached. What was cut from a unit of more than `most_members` is not used, nor is
    what was made in pieces unless it `takes_pieces`. A compile waits for a twin that holds its lock in `twin_folder`.
    """

    observer: str = ""
    roots: Mapping[str, str] = {}
    relocatable: Sequence[str] = ()
    path_use: PathUse = PathUse()
    digests_folder: str = ""
    platform: str = ""
    folders: Sequence[str] = ()
    writable_folder: str = ""
    has_remote: bool = False
    most_members: int = 1
    twin_folder: str = ""
    takes_pieces: bool = False


class StandIn(NamedTuple):
    """A compile that stands in for another tool's nvcc, whose priority and cores it takes on, where they are given.

    It keeps the caller's language and every message, and fails where only the caller's process has what it needs.
    If the caller's messages go to a `terminal`, an error keeps its colours.
    """

    niceness: int | None = None
    cpus: Sequence[int] = ()
    terminal: bool = False


class FarmTools(NamedTuple):
    """Our own programs that go to a farm with each action. See native/."""

    launcher: str
    sandbox: str


class KernelOrder(NamedTuple):
    """The kernels that a lazy file's text has switched on, and the `commands` of its pass."""

    kernels: Sequence[str]
    commands: Sequence[Sequence[str]]


class Assignment(NamedTuple):
    """One compile, or with `relay` a scheduler's client that starts another worker on that text.

    `command` is the compiler with its flags, and `fallback` one to try if that finds an error. If it `is_directed`,
    the pool says when each task starts. Otherwise they run in their order, on so many `cores`.
    """

    command: Sequence[str]
    cwd: str
    scratch: str = ""
    way: Way = Way.WHOLE
    sources: Sequence[Source] = ()
    # What generated sources start with.
    preamble: str = ""
    launcher: Sequence[str] = ()
    fallback: Sequence[str] = ()
    fallback_warning: str = ""
    steps: StepOptions = StepOptions()
    is_directed: bool = False
    cores: int = 1
    # The flag with which a whole compile makes its product.
    phase: str = "-c"
    # For a compiler that runs its steps itself: `-MD` or `-MMD`. Empty if nvcc was asked for no depfile.
    depfile_flag: str = "-MD"
    caching: Caching = Caching()
    environ: dict[str, str] | None = None
    sample_with: Sequence[str] = ()
    relay: str = ""
    stand_in: StandIn | None = None
    kernel_order: KernelOrder | None = None
    # It is given if the pool may send tasks to a farm.
    farm: FarmTools | None = None

    @property
    def own_folders(self) -> list[str]:
        """What lies in these is no input: the compile's own files, and generated sources, which are in their keys."""
        return [self.scratch, *{os.path.dirname(source.path) for source in self.sources if source.text}]

    def owns(self, path: str) -> bool:
        return path.startswith(tuple(f"{folder}/" for folder in self.own_folders))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Assignment":
        sources = [Source(*source) for source in fields["sources"]]
        steps, stand_in = StepOptions(*fields["steps"]), fields["stand_in"] and StandIn(*fields["stand_in"])
        way, caching = Way(fields["way"]), Caching(*fields["caching"])
        caching = caching._replace(path_use=PathUse.from_json(caching.path_use))
        steps = steps._replace(
            laziness=steps.laziness and Laziness(*steps.laziness), dividing=Dividing(*steps.dividing)
        )
        order = fields["kernel_order"] and KernelOrder(*fields["kernel_order"])
        farm = fields["farm"] and FarmTools(*fields["farm"])
        return cls(**fields)._replace(
            way=way, sources=sources, steps=steps, caching=caching, stand_in=stand_in, kernel_order=order, farm=farm
        )
